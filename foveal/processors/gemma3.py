"""Gemma 3: the image stretched to one square tile, with bidirectional attention."""

from torch import Tensor

from foveal.processors.base import VisionFamily
from foveal.protocol.prompt import ImageSize, PreparedImage


class Gemma3(VisionFamily):
    placeholder = "<start_of_image>"
    image_markers = r"<(start_of_image|end_of_image|image_soft_token)>"

    @property
    def min_tokens(self) -> int:
        return int(self.hf_config.mm_tokens_per_image)

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        return int(self.hf_config.vision_config.image_size) ** 2

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        features = self.process(image, do_pan_and_scan=False)
        tile = self.tile(features["pixel_values"][0], self.min_tokens)
        text = self.processor.replace_image_token(features, 0)
        size = ImageSize(*features["pixel_values"][0].shape[-2:])
        return PreparedImage(text, (tile,), is_bidirectional=True, size=size)
