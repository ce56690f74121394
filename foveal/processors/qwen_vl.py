"""Qwen2-VL to Qwen3.5, and GLM-4.1V: one tile near the image's size, with positions in a grid."""

import math

import numpy as np
from torch import Tensor

from foveal.config.transformers_internals import glm_image_size, qwen_image_size
from foveal.processors.base import VisionFamily, not_too_long, resized
from foveal.protocol.prompt import ImageSize, PreparedImage

_LOW_DETAIL_TOKENS = 256


class QwenVL(VisionFamily):
    placeholder = "<|image_pad|>"
    image_text = "<|vision_start|>{}<|vision_end|>"
    image_markers = r"<\|(vision_start|vision_end|vision_pad|image_pad|video_pad)\|>"

    @property
    def min_tokens(self) -> int:
        return 1

    @property
    def image_token_ids(self) -> list[int]:
        return [self.hf_config.image_token_id, self.hf_config.video_token_id]

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        budget = _budget(is_low, max_tokens)
        return min(self._size_limits["longest_edge"], budget * self._token_side**2)

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        image = not_too_long(image)
        side = self._token_side
        height, width = self._default_size(image.shape[1], image.shape[2])
        rows = height // side
        columns = width // side
        budget = _budget(is_low, max_tokens)
        if rows * columns <= budget:
            features = self.process(image, temporal_patch_size=1, size=self._size_limits)
        else:
            rows, columns = largest_grid(image.shape[1] / image.shape[2], budget)
            image = resized(image, rows * side, columns * side)
            features = self.process(image, temporal_patch_size=1, do_resize=False)
        patch_size = self.processor.image_processor.patch_size
        patches = features["pixel_values"].view(-1, 3, patch_size, patch_size)
        tile = self.tile(patches, rows * columns, grid=features["image_grid_thw"][0])
        positions = np.indices((1, rows, columns)).reshape(3, -1)  # time, row and column
        text = self.processor.replace_image_token(features, 0)
        return PreparedImage(text, (tile,), positions, size=ImageSize(rows * side, columns * side))

    @property
    def _token_side(self) -> int:
        """The side of one token's square, in pixels."""
        image_processor = self.processor.image_processor
        return int(image_processor.patch_size * image_processor.merge_size)

    @property
    def _size_limits(self) -> dict[str, int]:
        """The fewest and the most pixels in an image, under transformers' names."""
        size = self.processor.image_processor.size
        return {"shortest_edge": size.shortest_edge, "longest_edge": size.longest_edge}

    def _default_size(self, height: int, width: int) -> tuple[int, int]:
        min_pixels, max_pixels = self._size_limits.values()
        return qwen_image_size(height, width, self._token_side, min_pixels, max_pixels)


class Glm4v(QwenVL):
    placeholder = "<|image|>"
    image_text = "<|begin_of_image|>{}<|end_of_image|>"
    image_markers = r"<\|((begin|end)_of_)?(image|video)\|>"

    @property
    def _size_limits(self) -> dict[str, int]:
        """The limits for one frame. The checkpoint's count every copy of it."""
        num_frames = self.processor.image_processor.temporal_patch_size
        return {name: limit // num_frames for name, limit in super()._size_limits.items()}

    def _default_size(self, height: int, width: int) -> tuple[int, int]:
        min_pixels, max_pixels = self._size_limits.values()
        return glm_image_size(height, width, self._token_side, min_pixels, max_pixels)


def largest_grid(height_by_width: float, max_cells: int) -> tuple[int, int]:
    """Returns the rows and columns of the largest grid of about this shape."""
    rows = min(max(1, int(math.sqrt(max_cells * height_by_width))), max_cells)
    columns = min(max(1, int(math.sqrt(max_cells / height_by_width))), max_cells // rows)
    return rows, columns


def _budget(is_low: bool, max_tokens: int) -> int:
    return min(max_tokens, _LOW_DETAIL_TOKENS) if is_low else max_tokens
