"""LLaVA-1.5: the image's middle square, as one tile."""

from torch import Tensor

from foveal.processors.base import VisionFamily, not_too_long
from foveal.protocol.prompt import ImageSize, PreparedImage


class Llava(VisionFamily):
    encoder_types = ("clip_vision_model", "siglip_vision_model")
    placeholder = "<image>"
    image_text = "{}\n"
    image_markers = r"<(image|video)>"

    @property
    def tokens_per_tile(self) -> int:
        vision = self.hf_config.vision_config
        num_tokens = int(vision.image_size // vision.patch_size) ** 2
        if vision.model_type == "clip_vision_model":
            num_tokens += 1  # its class token
        if self.hf_config.vision_feature_select_strategy == "default":
            num_tokens -= 1  # the first one is dropped
        return num_tokens

    @property
    def min_tokens(self) -> int:
        return self.tokens_per_tile

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        return int(self.hf_config.vision_config.image_size) ** 2

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        features = self.process(not_too_long(image))
        tile = self.tile(features["pixel_values"][0], self.tokens_per_tile)
        text = self.processor.replace_image_token(features, 0)
        return PreparedImage(text, (tile,), size=ImageSize(*features["pixel_values"][0].shape[-2:]))
