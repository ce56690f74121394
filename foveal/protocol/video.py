"""What is known of a video before its frames are decoded, and the parts that it becomes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VideoFacts:
    """A video at a constant rate. Uneven frames are repeated for as long as they are shown."""

    width: int  # as it is shown
    height: int
    num_frames: int
    fps: float
    is_frame_list: bool = False  # its sender has sampled it already, and states the rate
    held_frames: tuple[range, ...] = ()  # the indices at which each long-lasting frame is shown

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
