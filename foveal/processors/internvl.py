"""InternVL: the grid of square tiles nearest the image's shape, then the whole as one more."""

from torch import Tensor

from foveal.processors.base import VisionFamily
from foveal.protocol.prompt import PreparedImage


class InternVL(VisionFamily):
    title = "InternVL"
    model_types = ("internvl",)
    template = "chatml"
    placeholder = "<IMG_CONTEXT>"
    image_text = "{}\n"
    image_markers = r"<(IMG_CONTEXT|/?img|video)>"

    @property
    def min_tokens(self) -> int:
        return int(self.hf_config.image_seq_length)

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        stated = self.processor.image_processor
        return int(stated.max_patches * stated.size.height * stated.size.width)

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        stated = self.processor.image_processor
        # One tile is the overview.
        most = min(stated.max_patches, max_tokens // self.min_tokens - 1)
        made = self.process(
            image,
            crop_to_patches=not is_low and most > 1,
            min_patches=min(stated.min_patches, most),
            max_patches=most,
        )
        tiles = (self.tile(pixels, self.min_tokens) for pixels in made["pixel_values"])
        return PreparedImage(self.processor.replace_image_token(made, 0), tuple(tiles))
