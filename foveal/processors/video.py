"""Lays a video out as text and clips, in the way that each model's own processor does."""

import pkgutil
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from foveal.config import transformers_internals
from foveal.config.video_options import MAX_SAMPLED_FRAMES
from foveal.processors.base import MAX_ASPECT_RATIO, VisionFamily, resized
from foveal.processors.gemma4 import LOW_DETAIL_TOKENS, Gemma4
from foveal.processors.qwen_vl import largest_grid
from foveal.protocol.prompt import ImageSize, PreparedImage
from foveal.protocol.video import Clip, VideoFacts

if TYPE_CHECKING:
    from transformers import BaseVideoProcessor, BatchFeature

Options = Mapping[str, float]  # fps and num_frames
_DEFAULT_FPS = 2
_DEFAULT_NUM_FRAMES = 16
# The limits of qwen-vl-utils, with which Qwen2-VL and 2.5 are meant to be used.
_MAX_STEP_TOKENS = 768
_SHARE_OF_CONTEXT = 0.9
_ROOM_OVER_MIN_PIXELS = 1.05
_STAMP_TOKENS = 10  # of a step's time and markers


@dataclass(frozen=True)
class TokenBudget:
    """What a video's frames may cost."""

    is_low: bool  # the request's detail
    max_image_tokens: int
    max_tokens: int  # this video's part of the context


class FrameLayout:
    """Lays a video out as a few images, each after its time.

    That is for a model that knows no video. The subclasses have the other models' layouts.
    """

    def __init__(self, family: VisionFamily) -> None:
        self.family = family

    def lay_out(
        self, facts: VideoFacts, options: Options, budget: TokenBudget
    ) -> Iterator[str | Clip]:
        """Samples a video. As in vLLM, a list of frames is kept whole, and `fps` is its rate."""
        if facts.is_frame_list:
            facts = replace(facts, fps=options.get("fps", facts.fps))
            indices = _spread(facts, _count_frames(facts, options))
        else:
            indices = _cover_held_frames(self._choose_frames(facts, options), facts)
        return self._arrange(facts, indices, budget)

    def preprocess(self, clip: Clip, frames: Iterator[Tensor], max_tokens: int) -> PreparedImage:
        """Makes a clip's tiles. A frame is one small tile, whatever the request's detail."""
        return self.family.preprocess(next(frames), True, max_tokens)

    def _choose_frames(self, facts: VideoFacts, options: Options) -> list[int]:
        options = options or {"fps": 1, "num_frames": _DEFAULT_NUM_FRAMES}
        return _spread(facts, _count_frames(facts, options))

    def _arrange(
        self, facts: VideoFacts, indices: list[int], budget: TokenBudget
    ) -> Iterator[str | Clip]:
        for index in indices:
            yield f"Frame at {index / facts.fps:.1f} s:"
            yield Clip((index,))

    @property
    def _processor(self) -> "BaseVideoProcessor":
        return self.family.processor.video_processor

    def _sample(self, facts: VideoFacts, **options: Any) -> list[int]:
        metadata = transformers_internals.make_video_metadata(facts.num_frames, facts.fps)
        return [int(index) for index in self._processor.sample_frames(metadata, **options)]

    def _resize(self, frames: Tensor, **options: Any) -> "BatchFeature":
        """Runs the checkpoint's video processor, but stops before it normalises the pixels."""
        return self._processor(
            [frames],
            input_data_format="channels_first",
            do_sample_frames=False,
            do_rescale=False,
            do_normalize=False,
            **options,
        )


class SmolVlmVideo(FrameLayout):
    """SmolVLM2: an introduction, and then each frame after its time."""

    def _choose_frames(self, facts: VideoFacts, options: Options) -> list[int]:
        if not options:
            return self._sample(facts)
        count = _count_frames(facts, options)  # its own num_frames is only a limit
        return self._sample(facts, num_frames=count, fps=options.get("fps", count / facts.seconds))

    def _arrange(
        self, facts: VideoFacts, indices: list[int], budget: TokenBudget
    ) -> Iterator[str | Clip]:
        from num2words import num2words

        texts = transformers_internals.get_smolvlm_video_texts()
        intro = texts.intro.format(
            frame_count=num2words(len(indices)),
            video_duration=timedelta(seconds=int(facts.seconds)),
        )
        for index in indices:
            minutes, seconds = divmod(int(index / facts.fps), 60)
            stamp = f"{minutes:02d}:{seconds:02d}"
            yield intro + texts.timestamp.format(timestamp=stamp)
            yield Clip((index,))
            intro = ""
        yield texts.outro

    def preprocess(self, clip: Clip, frames: Iterator[Tensor], max_tokens: int) -> PreparedImage:
        pixels = self._resize(next(frames)[None], do_pad=False)["pixel_values"][0][0]
        text = self.family.processor.replace_image_token({"rows": [[0]], "cols": [[0]]}, 0)
        tile = self.family.tile(pixels, self.family.min_tokens, self._processor)
        return PreparedImage(text, (tile,), size=ImageSize(*pixels.shape[-2:]))


class EmbeddingGemmaVideo(FrameLayout):
    """EmbeddingGemma 2: frames with no text between them, each a smaller image.

    They take the image's placeholder for the video's, which the model cannot tell apart.
    """

    family: Gemma4

    def _choose_frames(self, facts: VideoFacts, options: Options) -> list[int]:
        processor = self._processor
        default_fps = None if options else processor.fps
        default_limit = MAX_SAMPLED_FRAMES if options else processor.max_frames
        return self._sample(
            facts,
            fps=min(options["fps"], facts.fps) if "fps" in options else default_fps,
            max_frames=options.get("num_frames", default_limit),
            overflow_strategy="uniform" if options else processor.overflow_strategy,
        )

    def _arrange(
        self, facts: VideoFacts, indices: list[int], budget: TokenBudget
    ) -> Iterator[str | Clip]:
        num_tokens = LOW_DETAIL_TOKENS if budget.is_low else self._processor.max_soft_tokens
        num_tokens = min(num_tokens, self.family.processor.image_processor.max_soft_tokens)
        size = self.family.choose_size(
            facts.height, facts.width, num_tokens, budget.max_image_tokens
        )
        for index in indices:
            yield Clip((index,), self.family.count_tokens(size), size)

    def preprocess(self, clip: Clip, frames: Iterator[Tensor], max_tokens: int) -> PreparedImage:
        assert clip.size
        return self.family.preprocess_at(next(frames), clip.size)


class QwenVideo(FrameLayout):
    """Qwen2-VL and 2.5: one clip, with a tile for each step of a few frames."""

    def _choose_frames(self, facts: VideoFacts, options: Options) -> list[int]:
        depth = self._processor.temporal_patch_size
        if facts.num_frames < depth:
            return [0]
        if "num_frames" in options:
            count = max(depth, _count_frames(facts, options) // depth * depth)
            return self._sample(facts, num_frames=count)
        return self._sample(facts, fps=options.get("fps", self._processor.fps or _DEFAULT_FPS))

    def _arrange(
        self, facts: VideoFacts, indices: list[int], budget: TokenBudget
    ) -> Iterator[str | Clip]:
        depth = self._processor.temporal_patch_size
        sampled_fps = len(indices) / facts.num_frames * facts.fps
        padding = [indices[-1]] * (-len(indices) % depth)
        indices = indices + padding
        size = self._choose_size(facts, len(indices), budget)
        return self._clips(facts, indices, size, depth / sampled_fps)

    def preprocess(self, clip: Clip, frames: Iterator[Tensor], max_tokens: int) -> PreparedImage:
        assert clip.size
        depth = self._processor.temporal_patch_size
        side = self._processor.patch_size
        height, width = clip.size
        rows = height // self._cell
        columns = width // self._cell
        tiles = []
        while step := [resized(frame, height, width) for frame in islice(frames, depth)]:
            features = self._resize(torch.stack(step), do_resize=False)
            patches = features["pixel_values_videos"].view(-1, 3, depth, side, side).transpose(1, 2)
            grid = features["video_grid_thw"][0]
            tiles.append(self.family.tile(patches, rows * columns, self._processor, grid=grid))
        positions = np.indices((len(tiles), rows, columns)).reshape(3, -1)
        positions[0] = positions[0].astype(np.float32) * np.float32(clip.positions_per_step)
        text = self.family.processor.video_token * clip.num_tokens
        return PreparedImage(text, tuple(tiles), positions, size=ImageSize(height, width))

    @property
    def _cell(self) -> int:
        return int(self._processor.patch_size * self._processor.merge_size)

    def _choose_size(self, facts: VideoFacts, count: int, budget: TokenBudget) -> tuple[int, int]:
        """Returns the frames' height and width, so that a step is no larger than an image.

        It asks the processor, with frames that have no data.
        """
        longest = MAX_ASPECT_RATIO * min(facts.height, facts.width)
        height = min(facts.height, longest)
        width = min(facts.width, longest)
        frames = torch.empty(count, 3, height, width, device="meta")
        pixel_limits = {
            "shortest_edge": self._processor.size.shortest_edge,
            "longest_edge": self._max_pixels(count, budget),
        }
        grid = self._resize(frames, size=pixel_limits)["video_grid_thw"][0].tolist()
        rows = grid[1] // self._processor.merge_size
        columns = grid[2] // self._processor.merge_size
        max_cells = self.family.max_pixels(budget.is_low, budget.max_image_tokens) // self._cell**2
        if rows * columns > max_cells:
            rows, columns = largest_grid(height / width, max_cells)
        return rows * self._cell, columns * self._cell

    def _max_pixels(self, count: int, budget: TokenBudget) -> int:
        """Returns the most pixels in one of `count` frames, so that all of them fit the context.

        These checkpoints state only the limit for an image, which is 21 times a frame's.
        """
        num_steps = count // self._processor.temporal_patch_size
        num_tokens = min(_MAX_STEP_TOKENS, _SHARE_OF_CONTEXT * budget.max_tokens / num_steps)
        size = self._processor.size
        num_pixels = max(num_tokens * self._cell**2, _ROOM_OVER_MIN_PIXELS * size.shortest_edge)
        return int(min(num_pixels, size.longest_edge))

    def _clips(
        self, facts: VideoFacts, indices: list[int], size: tuple[int, int], step_seconds: float
    ) -> Iterator[str | Clip]:
        rate = getattr(self.family.hf_config.vision_config, "tokens_per_second", None)
        yield self._clip(indices, size, rate * step_seconds if rate else 1)

    def _clip(self, indices: list[int], size: tuple[int, int], positions_per_step: float) -> Clip:
        num_steps = len(indices) // self._processor.temporal_patch_size
        num_tokens = num_steps * size[0] * size[1] // self._cell**2
        return Clip(tuple(indices), num_tokens, size, positions_per_step)


class StampedQwenVideo(QwenVideo):
    """Qwen3-VL and 3.5: a clip for each step, after its time in text."""

    def _max_pixels(self, count: int, budget: TokenBudget) -> int:
        """Returns the most pixels in all the frames: the processor's limit, or what fits."""
        depth = self._processor.temporal_patch_size
        num_tokens = _SHARE_OF_CONTEXT * budget.max_tokens - _STAMP_TOKENS * (count // depth)
        size = self._processor.size
        fitting = max(
            num_tokens * depth * self._cell**2, _ROOM_OVER_MIN_PIXELS * size.shortest_edge
        )
        return int(min(fitting, size.longest_edge))

    def _clips(
        self, facts: VideoFacts, indices: list[int], size: tuple[int, int], step_seconds: float
    ) -> Iterator[str | Clip]:
        depth = self._processor.temporal_patch_size
        for start in range(0, len(indices), depth):
            step = indices[start : start + depth]
            seconds = (step[0] / facts.fps + step[-1] / facts.fps) / 2
            yield f"<{seconds:.1f} seconds>"
            yield self._clip(step, size, 1)


def _count_frames(facts: VideoFacts, options: Options) -> int:
    """Returns the fewest that any of the options allows."""
    by_rate = round(options["fps"] * facts.seconds) if "fps" in options else facts.num_frames
    limit = options.get("num_frames", MAX_SAMPLED_FRAMES)
    return int(max(1, min(by_rate, facts.num_frames, limit)))


def _spread(facts: VideoFacts, count: int) -> list[int]:
    """Returns the frames in the middle of `count` equal parts."""
    return [int((part + 0.5) * facts.num_frames / count) for part in range(count)]


def _cover_held_frames(indices: list[int], facts: VideoFacts) -> list[int]:
    """Moves samples that repeat a held frame to the held frames that have none, longest first.

    A long recording's samples may be further apart than its screens last.
    """
    spare: list[int] = []
    unseen = []
    for held in facts.held_frames:
        samples = indices[bisect_left(indices, held.start) : bisect_left(indices, held.stop)]
        spare += samples[:-1]
        if not samples:
            unseen.append(held)
    moved = list(indices)
    for held in sorted(unseen, key=len, reverse=True)[: len(spare)]:
        middle = held[len(held) // 2]
        nearest = spare.pop(int(np.abs(np.subtract(spare, middle)).argmin()))
        moved[moved.index(nearest)] = middle
    return sorted(moved)


def find_layout(family: VisionFamily) -> FrameLayout:
    """Returns the layout of the family's row, or the plain one if it has no video processor."""
    if not getattr(family.processor, "video_processor", None):
        return FrameLayout(family)
    layout_type: type[FrameLayout] = pkgutil.resolve_name(f"{__name__}:{family.spec.video_layout}")
    return layout_type(family)
