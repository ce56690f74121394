"""Runs the vision encoder in slices of time, so that decoding continues during a long tile."""

import math
import time
from collections.abc import Callable, Container, Hashable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class TimeSlicer(Generic[Result]):
    """Suspends its work in a greenlet whenever a slice of time runs out.

    The work is transformers' code, which cannot be split into steps. A greenlet stays on the same
    thread, whose OpenMP workers are already running.
    """

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self._tasks: dict[Hashable, Any] = {}  # the unfinished ones
        self._task: Any = None  # the one that is running
        self._deadline = math.inf

    def run(self, key: Hashable, work: Callable[[], Result]) -> Result | None:
        """Runs the work for one slice, and returns its result, or None if it is unfinished.

        The same `key` resumes it.
        """
        if self.seconds == math.inf:
            return work()
        from greenlet import greenlet

        self._task = self._tasks.pop(key, None) or greenlet(work)
        self._deadline = time.perf_counter() + self.seconds
        try:
            result: Result | None = self._task.switch()
        finally:
            if not self._task.dead:
                self._tasks[key] = self._task
            self._deadline = math.inf
            self._task = None
        return result

    def pause(self) -> None:
        """Suspends the work if its slice is over. The work has to call this often."""
        if time.perf_counter() >= self._deadline:
            self._task.parent.switch(None)

    def keep_only(self, keys: Container[Hashable]) -> None:
        """Abandons all other unfinished work, and so frees its memory."""
        self._tasks = {key: task for key, task in self._tasks.items() if key in keys}
