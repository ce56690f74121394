"""LLaVA-NeXT and LLaVA-OneVision: the whole image as one tile, then a grid at its own shape.

The grid's embeddings are stitched into rows, cut free of padding and ended with newlines. So an
image is one Tile, whose parts are encoded and cached apart.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from transformers.image_processing_utils import select_best_resolution

from foveal.processors.base import resized
from foveal.processors.llava import Llava
from foveal.protocol.chat import Detail
from foveal.protocol.prompt import ImageSize, PreparedImage, Tile

_SHRINK_STEP = 0.95
_MAX_PADDED_SIDE = 4096


class LlavaNext(Llava):
    @property
    def min_tokens(self) -> int:
        return self.tokens_per_tile + 1  # and a newline

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        grids = self.processor.image_processor.image_grid_pinpoints
        return int(max(height * width for height, width in grids))

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        _, height, width = image.shape
        size = None if is_low else self._largest_size(height, width, max_tokens)
        if size is None:
            return self._join([self.overview(image)], self.min_tokens, (0, 0))
        features = self.process(resized(image, *size), do_pad=False)
        return self._join(features["pixel_values"][0], self._count(size), size)

    def overview(self, image: Tensor) -> Tensor:
        side = self.hf_config.vision_config.image_size
        return resized(image, side, side)

    def _join(
        self, pixels: Iterable[Tensor], num_tokens: int, size: tuple[int, int]
    ) -> PreparedImage:
        parts = [self.tile(part, self.tokens_per_tile) for part in pixels]
        whole = Tile.of({"size": size}, num_tokens, parts)
        return PreparedImage(self.placeholder * num_tokens, (whole,), size=self._seen_size(size))

    def _seen_size(self, size: tuple[int, int]) -> ImageSize:
        """Returns an image's size within its grid, less the padding, or else the overview's."""
        if not any(size):
            side = self.hf_config.vision_config.image_size
            return ImageSize(side, side)
        grid = select_best_resolution(size, self.processor.image_processor.image_grid_pinpoints)
        scale = min(grid[0] / size[0], grid[1] / size[1])
        height = min(math.ceil(size[0] * scale), grid[0])
        width = min(math.ceil(size[1] * scale), grid[1])
        return ImageSize(height, width)

    def _largest_size(self, height: int, width: int, max_tokens: int) -> tuple[int, int] | None:
        """Returns the largest image size whose grid fits in `max_tokens`, or None if none does."""
        size = (height, width)
        scale = 1.0
        while self._count(size) > max_tokens:
            if max(size) <= self.hf_config.vision_config.image_size:
                return None
            scale *= _SHRINK_STEP
            size = max(1, int(height * scale)), max(1, int(width * scale))
        return size

    def _count(self, size: tuple[int, int]) -> int:
        side = self.hf_config.vision_config.image_size
        features = {
            "image_sizes": [size],
            "pixel_values": torch.empty(1, 1, 3, side, side, device="meta"),
            "batch_num_images": [1],
        }
        return int(self.processor.replace_image_token(features, 0).count(self.placeholder))


class LlavaOnevision(LlavaNext):
    def detail_among(self, detail: Detail, num_images: int) -> Detail:
        return detail if num_images == 1 else "low"  # as it was trained

    def overview(self, image: Tensor) -> Tensor:
        """Returns the whole image as one tile. Without a grid, it is padded to a square."""
        image_processor = self.processor.image_processor
        _, height, width = image.shape
        if max(height, width) > max(_MAX_PADDED_SIDE, 2 * min(height, width)):
            scale = _MAX_PADDED_SIDE / max(height, width)  # or the padding would take gigabytes
            image = resized(image, height * scale, width * scale)
        grey = tuple(int(255 * level) for level in image_processor.image_mean)
        square = image_processor.pad_to_square(image, grey)
        tile: Tensor = image_processor.resize(
            square, image_processor.size, image_processor.resample
        )
        return tile
