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
        # A request has two outputs where an overlapped step is followed by a plain one.
        ended = {output.request_id for output in step.outputs if output.is_last}
        decoding = {output.request_id for output in step.outputs if output.tokens} - ended
        steady = decoding & self._decoding
        self._decoding = decoding
        outputs = []
        for output in step.outputs:
            self._held.setdefault(output.request_id, []).append(output)
            if output.request_id not in steady:
                outputs += self._held.pop(output.request_id)
        now = self._clock()
        # The next step may be long if it encodes an image, and never come if nothing decodes.
        will_encode = step.stats.encoder_queries > step.stats.encoder_hits
        if now >= self._due or will_encode or not decoding:
            for held in self._held.values():
                outputs += held
            self._held = {}
            self._due = now + _INTERVAL
        if outputs or not decoding or step.stats != SchedulerStats():
            self._send(replace(step, outputs=outputs))
