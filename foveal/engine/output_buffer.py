"""Batches the outputs of quick steps, because each message takes a core from the next step."""

import time
from collections.abc import Callable
from dataclasses import replace

from foveal.engine.messages import EngineCoreOutputs, SchedulerStats

_INTERVAL = 1 / 30  # seconds; a reader cannot tell this from one token at a time


class OutputBuffer:
    """Buffers decode outputs for up to 1/30 s.

    A first token, a last token or any change in the batch is sent at once.
    """

    def __init__(
        self, send: Callable[[EngineCoreOutputs], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._send = send
        self._clock = clock
        self._buffered: EngineCoreOutputs | None = None
        self._decoding: set[int] = set()  # the requests that got a token in the last step
        self._due = 0.0

    def put(self, step: EngineCoreOutputs) -> None:
        going_on = [o.request_id for o in step.outputs if o.tokens and not o.is_last]
        decoding = set(going_on)
        is_steady = decoding == self._decoding and 0 < len(going_on) == len(step.outputs)
        is_quiet = step.stats == SchedulerStats() and not step.num_waiting
        earlier = self._buffered.outputs if self._buffered else []
        self._buffered = replace(step, outputs=earlier + step.outputs)
        self._decoding = decoding
        if not (is_steady and is_quiet) or self._clock() >= self._due:
            self.flush()

    def flush(self) -> None:
        if self._buffered:
            self._send(self._buffered)
            self._buffered = None
            self._due = self._clock() + _INTERVAL
