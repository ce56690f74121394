"""What the scheduler asks of the runner in one step, and what it gets back."""

from dataclasses import dataclass, field, replace

from foveal.engine.messages import SchedulerStats, Token
from foveal.engine.scheduling.lanes import Turn
from foveal.engine.scheduling.sequence import Sequence
from foveal.errors import FovealError
from foveal.protocol.prompt import PlacedTile, Tile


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
    state_indices: tuple[int, int] | None = None  # the recurrent states to read and to write
    draft: tuple[int, ...] = ()  # guesses at the sampled token and those after it

    @property
    def request_id(self) -> int:
        return self.sequence.request_id

    def next_row(self) -> "ScheduledRequest":
        """Returns the request that computes the first draft token."""
        return replace(self, start=self.stop, stop=self.stop + 1, draft=self.draft[1:])

    @property
    def tiles(self) -> list[PlacedTile]:
        return list(self.sequence.prompt.tiles_between(self.start, self.stop))


@dataclass
class SchedulerOutput:
    requests: list[ScheduledRequest] = field(default_factory=list)
    tiles: dict[bytes, Tile] = field(default_factory=dict)  # to encode first
    merges: dict[bytes, PlacedTile] = field(default_factory=dict)  # to assemble from parts next
    paused_tiles: set[bytes] = field(default_factory=set)  # half encoded, and still wanted
    num_tokens: int = 0
    num_draft_tokens: int = 0
    num_pixels: int = 0
    is_verifying: bool = False  # its logits are those of an earlier step's draft tokens
    turn: Turn | None = None  # that the step's time is charged to
    stats: SchedulerStats = field(default_factory=SchedulerStats)


@dataclass
class Launch:
    """What is known of a step as soon as it has been given to the device, by request id."""

    deferred: set[int] = field(default_factory=set)  # still waiting for tiles, so not computed
    errors: dict[int, FovealError] = field(default_factory=dict)


@dataclass
class RunnerOutput:
    """What is known once the device has finished the step, by request id."""

    tokens: dict[int, Token] = field(default_factory=dict)
    errors: dict[int, FovealError] = field(default_factory=dict)
    seconds: float = 0  # of the whole step
    encoder_seconds: float = 0
