"""What the scheduler asks of the executor in one step, and what it gets back."""

from dataclasses import dataclass, field

from foveal.engine.messages import DraftSource, SchedulerStats, Token
from foveal.engine.scheduling.fairness import StepPlan
from foveal.engine.scheduling.sequence import Sequence
from foveal.errors import FovealError
from foveal.protocol.lora import PlacedLora
from foveal.protocol.pooling import Vectors
from foveal.protocol.prompt import PlacedTile, Tile

Proposals = dict[int, tuple[int, ...]]  # a drafter's tokens, by request id


@dataclass(slots=True)
class ScheduledRequest:
    """One sequence's part of a step: its tokens from `start` to `stop - 1`.

    It has no tokens if the step only encodes some of an image's tiles for it.
    """

    sequence: Sequence
    start: int
    stop: int
    samples: bool  # these tokens reach the sequence's end, so a new one is sampled
    awaited_tiles: tuple[bytes, ...] = ()  # the keys of the tiles that this step encodes for it
    draft: tuple[int, ...] = ()  # guesses at the sampled token and those after it
    draft_source: DraftSource | None = None  # set once the caches have room for a draft
    num_proposals: int = 0  # the draft tokens that the model's drafter is asked for

    @property
    def request_id(self) -> int:
        return self.sequence.request_id

    @property
    def tiles(self) -> list[PlacedTile]:
        return list(self.sequence.prompt.tiles_between(self.start, self.stop))


@dataclass
class EncoderWork:
    """The vision encoder's part of a step, by the tiles' keys."""

    tiles: dict[bytes, Tile] = field(default_factory=dict)  # to encode first
    loras: dict[bytes, PlacedLora] = field(default_factory=dict)  # of those that an adapter changes
    merges: dict[bytes, PlacedTile] = field(default_factory=dict)  # to assemble from parts next
    paused_tiles: set[bytes] = field(default_factory=set)  # half encoded, and still wanted
    num_pixels: int = 0


@dataclass
class SchedulerOutput:
    """One step's work."""

    plan: StepPlan  # whose priority class the step's time is charged to
    encoder: EncoderWork
    stats: SchedulerStats
    requests: list[ScheduledRequest] = field(default_factory=list)
    num_tokens: int = 0  # without drafts


@dataclass
class RunnerOutput:
    """What is known once the device has finished a step, by request id."""

    # The sampled token, and one more for each draft token that was accepted.
    tokens: dict[int, tuple[Token, ...]] = field(default_factory=dict)
    vectors: dict[int, Vectors] = field(default_factory=dict)  # a pooling model's, in their place
    errors: dict[int, FovealError] = field(default_factory=dict)
    seconds: float = 0  # of the whole step
    encoder_seconds: float = 0
