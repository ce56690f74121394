"""Tells an engine that is slow from one that has hung, while it loads and while it serves."""

import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from foveal.engine.messages import EngineCoreOutputs

_MIN_CPU_USE = 0.03  # of one core. Idle threads' timers use less.
_MIN_BUSY_SECONDS = 600  # that a load may compute, as when it compiles, without its memory growing


class StepWatchdog:
    """Times how long the engine has owed an answer. Only a message from it resets the time."""

    def __init__(self, timeout: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._timeout = timeout
        self._clock = clock
        self._owed_since: float | None = None

    @property
    def has_expired(self) -> bool:
        return self._owed_since is not None and self._clock() - self._owed_since > self._timeout

    def on_submit(self) -> None:
        if self._owed_since is None:
            self._owed_since = self._clock()

    def on_step(self, step: EngineCoreOutputs, has_open_requests: bool) -> None:
        has_work = step.num_running or step.num_waiting
        if step.outputs or not has_work:  # an empty step beside waiting requests is no progress
            self._owed_since = self._clock() if has_work or has_open_requests else None


class LoadWatchdog:
    """Watches the processes of a loading engine, which sends nothing until it is ready.

    Loading can take an hour from a slow disk, so a fixed deadline would not do.
    """

    def __init__(
        self, pid: int, timeout: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._pid = pid
        self._timeout = timeout
        self._clock = clock
        self._polled_at = self._active_at = self._grew_at = clock()
        self._cpu_seconds = 0.0
        self._num_bytes = 0

    def find_hang(self) -> str | None:
        """Returns how the load has hung, if it has. Call it about once a second."""
        now = self._clock()
        cpu_seconds, num_bytes = self._measure()
        if num_bytes > self._num_bytes:
            self._active_at = self._grew_at = now
        elif cpu_seconds - self._cpu_seconds > _MIN_CPU_USE * (now - self._polled_at):
            self._active_at = now
        self._polled_at = now
        self._cpu_seconds = cpu_seconds
        self._num_bytes = num_bytes
        if now - self._active_at > self._timeout:
            return f"did nothing for {self._timeout:g} s"
        limit = max(self._timeout, _MIN_BUSY_SECONDS)
        if now - self._grew_at > limit:
            return f"was busy for {limit:g} s without loading anything"
        return None

    def _measure(self) -> tuple[float, int]:
        """Returns the CPU time of the engine and its ranks, and their resident memory."""
        cpu_seconds = 0.0
        num_bytes = 0
        with suppress(psutil.Error):
            engine = psutil.Process(self._pid)
            for process in (engine, *engine.children(recursive=True)):
                cpu_seconds += sum(process.cpu_times()[:4])
                num_bytes += process.memory_info().rss  # mapped weights are read into it
        return cpu_seconds, num_bytes
