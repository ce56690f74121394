"""LLaVA-1.5: the image's middle square, as one tile."""

from typing import ClassVar

from torch import Tensor

from foveal.processors.base import VisionFamily, not_too_long
from foveal.protocol.prompt import PreparedImage


class Llava(VisionFamily):
    title = "LLaVA-1.5"
    model_types: ClassVar[tuple[str, ...]] = ("llava",)
    encoder_types = ("clip_vision_model", "siglip_vision_model")
    template = "vicuna"
    placeholder = "<image>"
    image_text = "{}\n"
    image_markers = r"<(image|video)>"

    @property
    def tokens_per_tile(self) -> int:
        vision = self.hf_config.vision_config
        has_class_token = vision.model_type == "clip_vision_model"
        drops_first = self.hf_config.vision_feature_select_strategy == "default"
        return int((vision.image_size // vision.patch_size) ** 2 + has_class_token - drops_first)

    @property
    def min_tokens(self) -> int:
        return self.tokens_per_tile

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        return int(self.hf_config.vision_config.image_size) ** 2

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        made = self.process(not_too_long(image))
        tile = self.tile(made["pixel_values"][0], self.tokens_per_tile)
        return PreparedImage(self.processor.replace_image_token(made, 0), (tile,))
