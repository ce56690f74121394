"""InternVL: the grid of square tiles nearest the image's shape, then the whole as one more."""

from torch import Tensor

from foveal.processors.base import VisionFamily
from foveal.protocol.prompt import ImageSize, PreparedImage


class InternVL(VisionFamily):
    placeholder = "<IMG_CONTEXT>"
    image_text = "{}\n"
    image_markers = r"<(IMG_CONTEXT|/?img|video)>"

    @property
    def min_tokens(self) -> int:
        return int(self.hf_config.image_seq_length)

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        image_processor = self.processor.image_processor
        size = image_processor.size
        return int(image_processor.max_patches * size.height * size.width)

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        image_processor = self.processor.image_processor
        # One tile is the overview.
        max_patches = min(image_processor.max_patches, max_tokens // self.min_tokens - 1)
        features = self.process(
            image,
            crop_to_patches=not is_low and max_patches > 1,
            min_patches=min(image_processor.min_patches, max_patches),
            max_patches=max_patches,
        )
        tiles = (self.tile(pixels, self.min_tokens) for pixels in features["pixel_values"])
        num_tiles = len(features["pixel_values"])
        _, tile_height, tile_width = features["pixel_values"][0].shape
        rows, columns = _find_grid(max(1, num_tiles - 1), image.shape[2] / image.shape[1])
        size = ImageSize(rows * tile_height, columns * tile_width)
        text = self.processor.replace_image_token(features, 0)
        return PreparedImage(text, tuple(tiles), size=size)


def _find_grid(num_tiles: int, aspect_ratio: float) -> tuple[int, int]:
    """Returns the rows and columns that the processor has chosen, which it does not tell."""
    grids = [(num_tiles // n, n) for n in range(1, num_tiles + 1) if num_tiles % n == 0]
    return min(grids, key=lambda grid: abs(grid[1] / grid[0] - aspect_ratio))
