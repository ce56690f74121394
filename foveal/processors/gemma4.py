"""Gemma 4: the image as one tile of its own shape, scaled to a budget of tokens."""

from torch import Tensor

from foveal.processors.base import VisionFamily, resized
from foveal.protocol.prompt import PreparedImage

_LOW_DETAIL_TOKENS = 70  # the smallest budget that it was trained with


class Gemma4(VisionFamily):
    title = "Gemma 4"
    model_types = ("gemma4",)
    template = "gemma4"
    placeholder = "<|image|>"
    image_markers = r"<\|(image|audio|video)\|?>|<(image|audio)\|>"

    @property
    def min_tokens(self) -> int:
        return 1

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        stated = self.processor.image_processor
        return int(self._budget(is_low) * (stated.patch_size * stated.pooling_kernel_size) ** 2)

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        from transformers.models.gemma4.image_processing_gemma4 import (
            get_aspect_ratio_preserving_size,
        )

        stated = self.processor.image_processor
        side, pool = stated.patch_size, stated.pooling_kernel_size
        for budget in (self._budget(is_low), max_tokens):
            size = get_aspect_ratio_preserving_size(*image.shape[1:], side, budget * pool**2, pool)
            if (num_tokens := size[0] * size[1] // (side * pool) ** 2) <= max_tokens:
                break
        made = self.process(resized(image, *size), do_resize=False)
        # The processor's padding is dropped, so that the encoder needs no mask.
        patches, positions = (
            made[name][0, : num_tokens * pool**2] for name in ("pixel_values", "image_position_ids")
        )
        tile = self.tile(
            patches.view(-1, side, side, 3).movedim(-1, 1), num_tokens, positions=positions
        )
        is_bidirectional = bool(self.hf_config.text_config.use_bidirectional_attention)
        text = self.processor.replace_image_token(made, 0)
        return PreparedImage(text, (tile,), is_bidirectional=is_bidirectional)

    def _budget(self, is_low: bool) -> int:
        return _LOW_DETAIL_TOKENS if is_low else int(self.processor.image_processor.max_soft_tokens)
