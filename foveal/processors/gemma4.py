"""Gemma 4: the image as one tile of its own shape, scaled to a budget of tokens."""

from torch import Tensor

from foveal.config.transformers_internals import gemma4_image_size
from foveal.processors.base import VisionFamily, resized
from foveal.protocol.prompt import ImageSize, PreparedImage

LOW_DETAIL_TOKENS = 70  # the smallest budget that it was trained with


class Gemma4(VisionFamily):
    placeholder = "<|image|>"
    image_markers = r"<\|(image|audio|video)\|?>|<(image|audio)\|>"

    @property
    def min_tokens(self) -> int:
        return 1

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        return self._budget(is_low) * self._token_side**2

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        _, height, width = image.shape
        size = self.choose_size(height, width, self._budget(is_low), max_tokens)
        return self.preprocess_at(image, size)

    def choose_size(self, height: int, width: int, budget: int, max_tokens: int) -> tuple[int, int]:
        """Returns the height and width for a budget of tokens, or smaller ones to fit the limit."""
        side = self.processor.image_processor.patch_size
        pool = self.processor.image_processor.pooling_kernel_size
        size = gemma4_image_size(height, width, side, budget * pool**2, pool)
        if self.count_tokens(size) <= max_tokens:
            return size
        return gemma4_image_size(height, width, side, max_tokens * pool**2, pool)

    def count_tokens(self, size: tuple[int, int]) -> int:
        return size[0] * size[1] // self._token_side**2

    def preprocess_at(self, image: Tensor, size: tuple[int, int]) -> PreparedImage:
        side = self._patch_side
        features = self.process(resized(image, *size), do_resize=False)
        # The processor's padding is dropped, so that the encoder needs no mask.
        num_patches = size[0] * size[1] // side**2
        patches = features["pixel_values"][0, :num_patches].view(-1, side, side, 3)
        positions = features["image_position_ids"][0, :num_patches]
        tile = self.tile(patches.movedim(-1, 1), self.count_tokens(size), positions=positions)
        is_bidirectional = getattr(self.hf_config.text_config, "use_bidirectional_attention", None)
        text = self.processor.replace_image_token(features, 0)
        return PreparedImage(
            text, (tile,), is_bidirectional=bool(is_bidirectional), size=ImageSize(*size)
        )

    @property
    def _patch_side(self) -> int:
        return int(self.processor.image_processor.patch_size)

    @property
    def _token_side(self) -> int:
        image_processor = self.processor.image_processor
        return int(image_processor.patch_size * image_processor.pooling_kernel_size)

    def _budget(self, is_low: bool) -> int:
        return LOW_DETAIL_TOKENS if is_low else int(self.processor.image_processor.max_soft_tokens)


class Gemma4Unified(Gemma4):
    """Gemma 4 12B has no tower to pool patches, so its processor makes one for each token."""

    @property
    def _patch_side(self) -> int:
        return self._token_side
