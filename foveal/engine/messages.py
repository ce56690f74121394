"""The messages between the server's process and the engine's."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from foveal.config.cache import CacheConfig
from foveal.config.scheduler import SchedulerConfig
from foveal.config.sharing import Footprint
from foveal.errors import FovealError
from foveal.protocol.pooling import Vectors
from foveal.protocol.prompt import Prompt
from foveal.protocol.sampling import Sampling

_ONE_TOKEN = Sampling(max_tokens=1)

DraftSource = Literal["ngram", "prediction", "drafter"]


class ThinkingBudget(NamedTuple):
    """After `num_tokens` of reasoning, the tokens that end it are forced."""

    num_tokens: int
    start_ids: tuple[int, ...]  # none if the prompt has begun the reasoning
    end_ids: tuple[int, ...]


@dataclass(frozen=True)
class EngineCoreRequest:
    """Asks for one sequence. Each of a chat's `n` choices is a request of its own here."""

    id: int
    prompt: Prompt
    sampling: Sampling  # with the checkpoint's defaults filled in
    stop_token_ids: frozenset[int] = frozenset()
    seed: str | None = None
    grammar: str | None = None  # in llguidance's Lark, and known to compile
    parent_id: int | None = None  # the same for all the sequences of one caller's request
    prediction: tuple[int, ...] = ()  # tokens that the answer is expected to contain
    bad_words: tuple[tuple[int, ...], ...] = ()
    thinking_budget: ThinkingBudget | None = None
    is_grammar_slow: bool = False  # to compile
    logprob_token_ids: tuple[int, ...] = ()  # the alternatives to report, in place of the likeliest
    num_shared_tokens: int = 0  # at the start of its prompt, which its siblings have too

    @property
    def num_logprobs(self) -> int:
        """How many alternatives each of its tokens comes with."""
        return len(self.logprob_token_ids) or self.sampling.top_logprobs

    @classmethod
    def for_pooling(cls, id: int, prompt: Prompt, parent_id: int | None = None) -> Self:
        """Asks for a prompt's vector, which is scheduled like an answer of one token."""
        return cls(id, prompt, _ONE_TOKEN, parent_id=parent_id)


@dataclass(frozen=True)
class Abort:
    id: int


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


class EngineCoreOutput(NamedTuple):
    """One request's result from one step. Its last has a `finish_reason` or an `error`."""

    request_id: int
    tokens: tuple[Token, ...] = ()  # all but the last were drafted
    finish_reason: Literal["stop", "length"] | None = None
    error: FovealError | None = None
    num_cached_tokens: int = 0
    num_tiles_done: int = 0
    # Its share of the step's time, in the encoder and on its prompt.
    encoder_seconds: float = 0
    prefill_seconds: float = 0
    num_draft_tokens: int = 0  # that the step tried
    draft_source: DraftSource | None = None
    vector: Vectors | None = None  # what a pooling model gives in place of tokens

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


@dataclass
class SchedulerStats:
    """Counts the events of one step, for the metrics."""

    preemptions: int = 0
    prefix_queries: int = 0  # tokens
    prefix_hits: int = 0
    encoder_queries: int = 0  # tiles
    encoder_hits: int = 0


@dataclass(frozen=True)
class EngineCoreOutputs:
    """One step's results, and the engine's load after it."""

    outputs: list[EngineCoreOutput] = field(default_factory=list)
    stats: SchedulerStats = field(default_factory=SchedulerStats)
    num_running: int = 0
    num_waiting: int = 0
    num_served: int = 0  # callers' requests that have any of the running sequences
    kv_cache_usage: float = 0


@dataclass(frozen=True)
class Ready:
    """The engine's first message, once it has started."""

    scheduler_config: SchedulerConfig
    cache_config: CacheConfig
    summary: str  # the device, the kernels and the memory budget, for the log
    warning: str | None = None
    is_on_gpu: bool = False
    footprint: Footprint | None = None  # if it shares its device with other models
