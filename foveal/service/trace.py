"""Records one request's timings and counts, for its log line and the metrics, but no content."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from foveal.protocol.outputs import Usage

FIRST_TOKEN = "first_token"
# Of the stages that a request is in at once, the first here gets the time. So work hides waiting.
_PRECEDENCE = ("decode", "preprocess", "fetch", "load", "queue", "read")
_lock = threading.Lock()  # shared, since a trace has to be pickled


@dataclass
class Trace:
    started: float = field(default_factory=time.perf_counter)
    model: str = ""  # its name, on a server whose models load on demand
    lora: str = ""  # the name of its adapter
    # Each moment up to the first token counts for one stage, so they add up to `first_token`.
    seconds: dict[str, float] = field(default_factory=dict)
    num_images: int = 0
    num_images_cached: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    image_tokens: int = 0
    has_prediction: bool = False
    drafted: Counter[str] = field(default_factory=Counter)  # tokens, by where they came from
    accepted: Counter[str] = field(default_factory=Counter)  # of those
    finish_reasons: list[str] = field(default_factory=list)
    _stages: list[str] = field(default_factory=list)  # that it is in now

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @property
    def draft_tokens(self) -> int:
        return self.drafted.total()

    @property
    def accepted_tokens(self) -> int:
        return self.accepted.total()

    @property
    def drafter_tokens(self) -> int:
        return self.drafted["drafter"]

    @property
    def accepted_drafter_tokens(self) -> int:
        return self.accepted["drafter"]

    @property
    def usage(self) -> Usage:
        num_accepted = self.accepted["prediction"]
        num_rejected = self.drafted["prediction"] - num_accepted
        return Usage(
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            cached_tokens=self.cached_tokens,
            image_tokens=self.image_tokens,
            accepted_prediction_tokens=num_accepted if self.has_prediction else None,
            rejected_prediction_tokens=num_rejected if self.has_prediction else None,
        )

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Puts the request in a stage, from any thread. Outside all, it is being preprocessed."""
        with _lock:
            self._catch_up(default=stage if not self.seconds else "preprocess")
            self._stages.append(stage)
        try:
            yield
        finally:
            with _lock:
                self._catch_up()
                self._stages.remove(stage)

    def count_as_work(self, stage: str, seconds: float) -> None:
        """Moves time out of `queue`, once the engine has said that it spent it on this request."""
        with _lock:
            if FIRST_TOKEN not in self.seconds:
                self._catch_up()
                seconds = min(seconds, self.seconds.get("queue", 0))
                self._add("queue", -seconds)
                self._add(stage, seconds)

    def note_first_token(self) -> None:
        with _lock:
            self._catch_up()
            self.seconds.setdefault(FIRST_TOKEN, sum(self.seconds.values()))

    def _catch_up(self, default: str = "preprocess") -> None:
        """Gives the time that no stage has yet to the one that the request is in."""
        if FIRST_TOKEN not in self.seconds:
            stage = min(self._stages, key=_PRECEDENCE.index, default=default)
            self._add(stage, self.elapsed - sum(self.seconds.values()))

    def _add(self, stage: str, seconds: float) -> None:
        # It is replaced whole, since a log line may be reading it while a thread still works.
        self.seconds = self.seconds | {stage: self.seconds.get(stage, 0) + seconds}
