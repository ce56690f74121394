"""Runs the tower a slice at a time, so that a long tile holds up no stream and no new request."""

import math
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class TimeSlicer(Generic[Result]):
    """The work is transformers' code, so it is suspended where it stands, in a greenlet.

    That stays on the one thread, whose pool of workers is already warm.
    """

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self._key: Hashable = None
        self._task: Any = None
        self._deadline = math.inf

    def run(self, key: Hashable, work: Callable[[], Result]) -> Result | None:
        """Start the work, or go on with it. None while unfinished. Other work is given up."""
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
        """For the work to call, often."""
        if time.perf_counter() >= self._deadline:
            self._task.parent.switch(None)

    def abandon(self) -> None:
        self._key = self._task = None
