"""Qwen2-VL to Qwen3.5, and GLM-4.1V: one tile near the image's size, with positions in a grid."""

import math
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from foveal.processors.base import VisionFamily, not_too_long, resized
from foveal.protocol.prompt import PreparedImage

_LOW_DETAIL_TOKENS = 256


class QwenVL(VisionFamily):
    title = "Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5"
    model_types: ClassVar[tuple[str, ...]] = (
        "qwen2_vl",
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_vl_moe",
        "qwen3_5",
        "qwen3_5_moe",
    )
    template = "chatml"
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
        stated = self.processor.image_processor
        most = min(max_tokens, _LOW_DETAIL_TOKENS) if is_low else max_tokens
        return int(
            min(
                self._size_limits["longest_edge"],
                most * (stated.patch_size * stated.merge_size) ** 2,
            )
        )

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        stated, image = self.processor.image_processor, not_too_long(image)
        cell = stated.patch_size * stated.merge_size  # the side of one token, in pixels
        rows, columns = (side // cell for side in self._usual_size(image, cell))
        most = min(max_tokens, _LOW_DETAIL_TOKENS) if is_low else max_tokens
        if rows * columns <= most:
            made = self.process(image, temporal_patch_size=1, size=self._size_limits)
        else:
            rows, columns = largest_grid(image.shape[1] / image.shape[2], most)
            image = resized(image, rows * cell, columns * cell)
            made = self.process(image, temporal_patch_size=1, do_resize=False)
        patches = made["pixel_values"].view(-1, 3, stated.patch_size, stated.patch_size)
        tile = self.tile(patches, rows * columns, grid=made["image_grid_thw"][0])
        positions = np.indices((1, rows, columns)).reshape(3, -1)  # time, row and column
        return PreparedImage(self.processor.replace_image_token(made, 0), (tile,), positions)

    @property
    def _size_limits(self) -> dict[str, Any]:
        """The fewest and the most pixels in an image, under transformers' names."""
        size = self.processor.image_processor.size
        return {"shortest_edge": size.shortest_edge, "longest_edge": size.longest_edge}

    def _usual_size(self, image: Tensor, cell: int) -> Any:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        return smart_resize(*image.shape[1:], cell, *self._size_limits.values())


class Glm4v(QwenVL):
    title = "GLM-4.1V"
    model_types = ("glm4v",)
    template = "glm"
    placeholder = "<|image|>"
    image_text = "<|begin_of_image|>{}<|end_of_image|>"
    image_markers = r"<\|((begin|end)_of_)?(image|video)\|>"

    @property
    def _size_limits(self) -> dict[str, Any]:
        """The checkpoint's limits count every copy of the frame, and foveal makes only one."""
        num_frames = self.processor.image_processor.temporal_patch_size
        return {name: limit // num_frames for name, limit in super()._size_limits.items()}

    def _usual_size(self, image: Tensor, cell: int) -> Any:
        from transformers.models.glm4v.image_processing_glm4v import smart_resize

        return smart_resize(1, *image.shape[1:], 1, cell, *self._size_limits.values())


def largest_grid(height_by_width: float, max_cells: int) -> tuple[int, int]:
    rows = min(max(1, int(math.sqrt(max_cells * height_by_width))), max_cells)
    return rows, min(max(1, int(math.sqrt(max_cells / height_by_width))), max_cells // rows)
