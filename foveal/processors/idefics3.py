"""SmolVLM, SmolVLM2 and Idefics3: a grid of square tiles, then the whole picture as one more."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveal.chat import Detail
from foveal.mm.decoder_pool import Pixels
from foveal.processors.family import Family, cap_too_low
from foveal.prompt import PreparedImage, Tile


class Idefics3(Family):
    model_types = ("idefics3", "smolvlm")
    template = "idefics3"
    placeholder = "<image>"
    image_markers = r"<(image|video|fake_token_around_image|global-img|row_\d+_col_\d+)>"

    @property
    def max_patches(self) -> int:
        vision = self.config.vision_config
        return int(vision.image_size // vision.patch_size) ** 2

    def prepare(self, pixels: Pixels, detail: Detail, max_tokens: int | None) -> PreparedImage:
        per_tile = self.max_patches // self.config.scale_factor**2
        if max_tokens and max_tokens < per_tile:
            raise cap_too_low(per_tile)
        options = {"do_image_splitting": False} if detail == "low" else {}
        made = self._split(pixels, options)
        if max_tokens:
            made = self._shrink(pixels, made, max_tokens // per_tile)
        scaling = self._scaling()
        tiles = (
            Tile.of({"pixels": tile.to(torch.uint8), **scaling}, per_tile)
            for tile in made["pixel_values"][0]
        )
        return PreparedImage(self.processor.replace_image_token(made, 0), tuple(tiles))

    def encode(self, model: Any, inputs: list[dict[str, Tensor]]) -> list[Tensor]:
        pixels = torch.stack([(tile["pixels"] - tile["mean"]) / tile["std"] for tile in inputs])
        # Not get_image_features, which takes a tile of zeros for padding and drops it.
        tower = model.model.vision_model
        return list(model.model.connector(tower(pixels.to(tower.dtype)).last_hidden_state))

    def _split(self, pixels: Pixels, options: dict[str, Any]) -> Any:
        """Tiles stay bytes, a quarter of the size to hash and send. `encode` normalises them."""
        return self.processor.image_processor(
            [[torch.from_numpy(pixels).permute(2, 0, 1)]],
            input_data_format="channels_first",
            return_row_col_info=True,
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            **options,
        )

    def _shrink(self, pixels: Pixels, made: Any, max_tiles: int) -> Any:
        """Take a tile off the longer side until the grid fits."""
        side = self.processor.image_processor.max_image_size["longest_edge"]
        while len(made["pixel_values"][0]) > max_tiles:
            across = max(made["rows"][0][0], made["cols"][0][0]) - 1
            smaller = {"size": {"longest_edge": across * side}}
            made = self._split(pixels, smaller if across > 1 else {"do_image_splitting": False})
        return made

    def _scaling(self) -> dict[str, Any]:
        stated = self.processor.image_processor
        factor = np.float32(1 / stated.rescale_factor if stated.do_rescale else 1)
        mean, std = (stated.image_mean, stated.image_std) if stated.do_normalize else (0, 1)
        return {
            "mean": np.array(mean, np.float32).reshape(-1, 1, 1) * factor,
            "std": np.array(std, np.float32).reshape(-1, 1, 1) * factor,
        }
