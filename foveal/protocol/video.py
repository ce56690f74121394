"""What is known of a video before its frames are decoded, and the parts that it becomes."""

from dataclasses import dataclass
from typing import NamedTuple


class VideoFacts(NamedTuple):
    width: int  # as it is shown
    height: int
    num_frames: int
    fps: float  # on average

    @property
    def seconds(self) -> float:
        return self.num_frames / self.fps


@dataclass(frozen=True)
class Clip:
    """Sampled frames that take one placeholder, as an image does."""

    frames: tuple[int, ...]  # their indices
    num_tokens: int = 0  # if the frames' size decides it
    size: tuple[int, int] | None = None  # the height and width that they are resized to
    positions_per_step: float = 1  # along RoPE's axis of time
