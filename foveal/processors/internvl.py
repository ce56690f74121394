"""InternVL: the grid of square tiles nearest the image's shape, then the whole as one more."""

from torch import Tensor

from foveal.processors.base import VisionFamily
from foveal.protocol.prompt import PreparedImage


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
        return PreparedImage(self.processor.replace_image_token(features, 0), tuple(tiles))
