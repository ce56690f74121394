"""Gathers the reports of quick steps, as every one sent takes a core from the next step."""

import time
from collections.abc import Callable
from dataclasses import replace

from foveal.engine.messages import EngineCoreOutputs, SchedulerStats

_INTERVAL = 1 / 30  # no eye tells that from a token at a time


class OutputBuffer:
    """Holds nothing but tokens from the middle of answers, while only such steps are in sight."""

    def __init__(
        self, send: Callable[[EngineCoreOutputs], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._send, self._clock = send, clock
        self._held: EngineCoreOutputs | None = None
        self._writing: set[int] = set()  # the requests that got a token in the last step
        self._due = 0.0

    def put(self, report: EngineCoreOutputs) -> None:
        writing = {d.request_id for d in report.deltas if d.token and not d.is_last}
        is_steady = writing == self._writing and 0 < len(writing) == len(report.deltas)
        is_quiet = report.counts == SchedulerStats() and not report.num_waiting
        earlier = self._held.deltas if self._held else []
        self._held, self._writing = replace(report, deltas=earlier + report.deltas), writing
        if not (is_steady and is_quiet) or self._clock() >= self._due:
            self.flush()

    def flush(self) -> None:
        if self._held:
            self._send(self._held)
            self._held, self._due = None, self._clock() + _INTERVAL
