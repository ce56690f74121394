"""SmolVLM, SmolVLM2 and Idefics3: a grid of square tiles, then the whole image as one more."""

from typing import Any

from torch import Tensor
from transformers import BatchFeature

from foveal.processors.base import VisionFamily
from foveal.protocol.prompt import ImageSize, PreparedImage


class Idefics3(VisionFamily):
    placeholder = "<image>"
    image_markers = r"<(image|video|fake_token_around_image|global-img|row_\d+_col_\d+)>"

    @property
    def min_tokens(self) -> int:
        vision = self.hf_config.vision_config
        return int(vision.image_size // vision.patch_size // self.hf_config.scale_factor) ** 2

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        return int(self.processor.image_processor.size["longest_edge"]) ** 2

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        def split(**options: Any) -> BatchFeature:
            return self.process(image, return_row_col_info=True, do_pad=False, **options)

        features = split(do_image_splitting=False) if is_low else split()
        side = self.processor.image_processor.max_image_size["longest_edge"]
        # Take a tile off the longer side until the grid fits.
        while len(features["pixel_values"][0]) * self.min_tokens > max_tokens:
            across = max(features["rows"][0][0], features["cols"][0][0]) - 1
            if across > 1:
                features = split(size={"longest_edge": across * side})
            else:
                features = split(do_image_splitting=False)
        tiles = (self.tile(pixels, self.min_tokens) for pixels in features["pixel_values"][0])
        rows, columns = (max(1, int(features[name][0][0])) for name in ("rows", "cols"))
        text = self.processor.replace_image_token(features, 0)
        return PreparedImage(text, tuple(tiles), size=ImageSize(rows * side, columns * side))
