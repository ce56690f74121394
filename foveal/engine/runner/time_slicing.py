"""Runs the vision encoder in slices of time, so that decoding continues during a long tile."""

import math
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class TimeSlicer(Generic[Result]):
    """Suspends its work in a greenlet whenever a slice of time runs out.

    The work is transformers' code, which cannot be split into steps. A greenlet stays on the same
    thread, whose OpenMP workers are already running.
    """

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self._key: Hashable = None
        self._task: Any = None
        self._deadline = math.inf

    def run(self, key: Hashable, work: Callable[[], Result]) -> Result | None:
        """Runs the work for one slice, and returns its result, or None if it is unfinished.

        The same `key` resumes it. Another key abandons the unfinished work.
        """
        if self.seconds == math.inf:
            return work()
        from greenlet import greenlet

        if key != self._key:
            self._key, self._task = key, greenlet(work)
        self._deadline = time.perf_counter() + self.seconds
        try:
            result: Result | None = self._task.switch()
        finally:
            self._deadline = math.inf
            if self._task.dead:
                self.abandon()
        return result

    def pause(self) -> None:
        """Suspends the work if its slice is over. The work has to call this often."""
        if time.perf_counter() >= self._deadline:
            self._task.parent.switch(None)

    def abandon(self) -> None:
        self._key = self._task = None
