"""Batches the outputs of quick steps. Each message and each event of a stream takes CPU time."""

import time
from collections.abc import Callable
from dataclasses import replace

from foveal.engine.messages import EngineCoreOutput, EngineCoreOutputs, SchedulerStats

_INTERVAL = 1 / 30  # seconds; a reader cannot tell this from one token at a time


class OutputBuffer:
    """Holds the tokens from the middle of an answer for up to 1/30 s, or until the next step ends.

    Any other output is sent at once, behind those of its own request. The other requests' tokens
    stay, since in a large batch some answer begins or ends in most steps.
    """

    def __init__(
        self, send: Callable[[EngineCoreOutputs], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._send = send
        self._clock = clock
        self._held: dict[int, list[EngineCoreOutput]] = {}  # by their request
        self._decoding: set[int] = set()  # the requests that got a token in the last step
        self._due = 0.0

    def put(self, step: EngineCoreOutputs) -> None:
        decoding = {o.request_id for o in step.outputs if o.tokens and not o.is_last}
        steady = decoding & self._decoding
        self._decoding = decoding
        outputs = []
        for output in step.outputs:
            self._held.setdefault(output.request_id, []).append(output)
            if output.request_id not in steady:
                outputs += self._held.pop(output.request_id)
        now = self._clock()
        if now >= self._due or not decoding:  # without any, no further step may come
            for held in self._held.values():
                outputs += held
            self._held = {}
            self._due = now + _INTERVAL
        if outputs or not decoding or step.stats != SchedulerStats():
            self._send(replace(step, outputs=outputs))
