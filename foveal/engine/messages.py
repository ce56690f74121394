"""What goes into the engine and what comes out. These cross between processes."""

from dataclasses import dataclass, field
from typing import Literal

from foveal.protocol.prompt import Prompt
from foveal.protocol.sampling import Sampling


@dataclass(frozen=True)
class EngineCoreRequest:
    """One answer to make. Each of a chat's `n` choices is a request of its own."""

    id: int
    prompt: Prompt
    sampling: Sampling  # with the checkpoint's defaults filled in
    stop_token_ids: frozenset[int] = frozenset()
    seed: str = ""
    grammar: str | None = None  # in llguidance's Lark, and known to compile


@dataclass(frozen=True)
class Abort:
    id: int


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class EngineCoreOutput:
    """A request's news from one step. Its last has a `finish_reason` or an `error`."""

    request_id: int
    token: Token | None = None
    finish_reason: Literal["stop", "length"] | None = None
    error: str | None = None
    num_cached_tokens: int = 0
    num_tiles_done: int = 0
    encoder_seconds: float = 0

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


@dataclass
class SchedulerStats:
    """Events in one step, or a sum of them."""

    preemptions: int = 0
    prefix_queries: int = 0  # tokens
    prefix_hits: int = 0
    encoder_queries: int = 0  # tiles
    encoder_hits: int = 0


@dataclass(frozen=True)
class EngineCoreOutputs:
    """One step's outcome, and the state that it left."""

    deltas: list[EngineCoreOutput] = field(default_factory=list)
    counts: SchedulerStats = field(default_factory=SchedulerStats)
    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_num_pixels: int  # encoded in one step, unless that leaves no room for a single tile
    num_blocks: int
    num_states: int = 0  # for a decoder with recurrent layers
    num_usual_blocks: int | None = None  # the rest serve running answers, and keep no old prefix
    num_encoders: int = 1  # each with its own `max_num_pixels`


@dataclass(frozen=True)
class Ready:
    capacity: Capacity
    summary: str  # the device, the kernels and the memory budget, for people
    warning: str | None = None
