"""Records one request's timings and counts, for its log line and the metrics, but no content."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from foveal.protocol.outputs import Usage


@dataclass
class Trace:
    started: float = field(default_factory=time.perf_counter)
    model: str = ""  # its name, on a server whose models load on demand
    lora: str = ""  # the name of its adapter
    # load, fetch, decode, preprocess, queue and encoder are durations.
    # first_token is the time since `started`.
    seconds: dict[str, float] = field(default_factory=dict)
    num_images: int = 0
    num_images_cached: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    image_tokens: int = 0
    has_prediction: bool = False
    draft_tokens: int = 0
    accepted_tokens: int = 0  # of those
    finish_reasons: list[str] = field(default_factory=list)

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @property
    def usage(self) -> Usage:
        num_rejected = self.draft_tokens - self.accepted_tokens
        return Usage(
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            cached_tokens=self.cached_tokens,
            image_tokens=self.image_tokens,
            accepted_prediction_tokens=self.accepted_tokens if self.has_prediction else None,
            rejected_prediction_tokens=num_rejected if self.has_prediction else None,
        )

    def add(self, stage: str, seconds: float) -> None:
        self.seconds[stage] = self.seconds.get(stage, 0) + seconds

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        before = time.perf_counter()
        try:
            yield
        finally:
            self.add(stage, time.perf_counter() - before)
