"""Gemma 4: the image as one tile of its own shape, scaled to a budget of tokens."""

from torch import Tensor

from foveal.config.transformers_internals import gemma4_image_size
from foveal.processors.base import VisionFamily, resized
from foveal.protocol.prompt import PreparedImage

_LOW_DETAIL_TOKENS = 70  # the smallest budget that it was trained with


class Gemma4(VisionFamily):
    placeholder = "<|image|>"
    image_markers = r"<\|(image|audio|video)\|?>|<(image|audio)\|>"

    @property
    def min_tokens(self) -> int:
        return 1

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        image_processor = self.processor.image_processor
        token_side = image_processor.patch_size * image_processor.pooling_kernel_size
        return int(self._budget(is_low) * token_side**2)

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        side = self.processor.image_processor.patch_size
        pool = self.processor.image_processor.pooling_kernel_size
        _, height, width = image.shape
        for budget in (self._budget(is_low), max_tokens):
            size = gemma4_image_size(height, width, side, budget * pool**2, pool)
            num_tokens = size[0] * size[1] // (side * pool) ** 2
            if num_tokens <= max_tokens:
                break
        features = self.process(resized(image, *size), do_resize=False)
        # The processor's padding is dropped, so that the encoder needs no mask.
        num_patches = num_tokens * pool**2
        patches = features["pixel_values"][0, :num_patches].view(-1, side, side, 3)
        positions = features["image_position_ids"][0, :num_patches]
        tile = self.tile(patches.movedim(-1, 1), num_tokens, positions=positions)
        is_bidirectional = bool(self.hf_config.text_config.use_bidirectional_attention)
        text = self.processor.replace_image_token(features, 0)
        return PreparedImage(text, (tile,), is_bidirectional=is_bidirectional)

    def _budget(self, is_low: bool) -> int:
        return _LOW_DETAIL_TOKENS if is_low else int(self.processor.image_processor.max_soft_tokens)
