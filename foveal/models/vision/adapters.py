"""The adapters that put each family's tiles through its tower. `foveal.processors` makes them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from foveal.config.checkpoint import Checkpoint
from foveal.config.pretrained import load_pretrained
from foveal.config.transformers_internals import index_vision_grids
from foveal.kernels.transfer import upload
from foveal.models.layers.linear import LinearFactory
from foveal.models.vision import gemma4
from foveal.models.vision.splitter import Splitter

# A tile's inputs, with its pixels normalised. All but its sizes are on the model's device.
TileInputs = dict[str, Tensor]


class VisionAdapter(ABC):
    """Calls the vision part of one family's transformers model, and is its EncoderConfig."""

    overflows_float16 = False
    unused_modules: tuple[str, ...] = ()  # that are dropped from the model, not loaded
    num_float32_copies = 0  # of a layer's input that exist at its peak, whatever the type is

    def __init__(self, checkpoint: Checkpoint, hf_config: transformers.PreTrainedConfig) -> None:
        self.checkpoint = checkpoint
        self.hf_config = hf_config

    @property
    def max_bidirectional_tokens(self) -> int:
        return 1

    @property
    def head_dim(self) -> int:
        return self._width // int(self.hf_config.vision_config.num_attention_heads)

    @property
    def _width(self) -> int:
        vision = self.hf_config.vision_config
        return int(getattr(vision, "embed_dim", vision.hidden_size))

    def estimate_bytes_per_pixel(self, dtype: torch.dtype) -> float:
        vision = self.hf_config.vision_config
        width = self._width
        patch_pixels = int(np.prod(np.broadcast_to(vision.patch_size, 2)))
        mlp = self.count_mlp_activations() * dtype.itemsize
        attention = (4 * dtype.itemsize + 4 * self.num_float32_copies) * width
        kept = self.count_kept_activations(patch_pixels) * dtype.itemsize
        return (max(mlp, attention) + kept) / patch_pixels + 3 * (1 + 2 * dtype.itemsize)

    def count_mlp_activations(self) -> int:
        return 2 * int(getattr(self.hf_config.vision_config, "intermediate_size", 4 * self._width))

    def count_kept_activations(self, patch_pixels: int) -> int:
        """Counts a patch's activations that outlast a sublayer."""
        return 5 * self._width

    def max_tile_pixels(self, max_tokens: int) -> int:
        return int(np.prod(np.broadcast_to(self.hf_config.vision_config.image_size, 2)))

    def blank_inputs(self, num_pixels: int) -> list[dict[str, NDArray[Any]]]:
        """Returns the inputs of tiles that have about this many pixels in all."""
        sides = np.broadcast_to(self.hf_config.vision_config.image_size, 2)
        num_tiles = math.ceil(num_pixels / sides.prod())
        return [{"pixels": np.zeros((3, *sides), np.uint8)}] * num_tiles

    def fuse_layers(self, linears: LinearFactory, splitter: Splitter) -> None:  # noqa: B027
        """Replaces whole layers of the store's tower, before its other modules are converted."""

    @abstractmethod
    def get_image_features(
        self, model: transformers.PreTrainedModel, tiles: list[TileInputs]
    ) -> Iterable[Tensor]:
        """Returns [tokens, hidden] for each tile, or [tokens, levels, hidden] for DeepStack.

        The first level replaces the placeholders, and level n is added to them after layer n.
        """

    def merge(
        self, model: transformers.PreTrainedModel, inputs: TileInputs, parts: list[Tensor]
    ) -> Tensor:
        """Returns the embeddings of a tile that has parts, given those of its parts."""
        raise NotImplementedError


def _stack_pixels(tiles: list[TileInputs]) -> Tensor:
    return torch.stack([tile["pixels"] for tile in tiles])


class FixedTiles(VisionAdapter):
    """Calls the model's own `get_image_features` on a stack of equal tiles."""

    def get_image_features(
        self, model: transformers.PreTrainedModel, tiles: list[TileInputs]
    ) -> Any:
        return model.model.get_image_features(_stack_pixels(tiles), return_dict=True).pooler_output


class Gemma3(FixedTiles):
    @property
    def max_bidirectional_tokens(self) -> int:
        return int(self.hf_config.mm_tokens_per_image)


class Idefics3(VisionAdapter):
    def get_image_features(
        self, model: transformers.PreTrainedModel, tiles: list[TileInputs]
    ) -> Any:
        # The model's own method takes a tile of zeros for padding, and drops it.
        patches = model.model.vision_model(_stack_pixels(tiles)).last_hidden_state
        return model.model.connector(patches)


class Llava(VisionAdapter):
    def count_kept_activations(self, patch_pixels: int) -> int:
        every_layer = int(self.hf_config.vision_config.num_hidden_layers) * self._width
        return super().count_kept_activations(patch_pixels) + every_layer

    def get_image_features(
        self, model: transformers.PreTrainedModel, tiles: list[TileInputs]
    ) -> Any:
        output = model.model.vision_tower(_stack_pixels(tiles), output_hidden_states=True)
        layers = self.hf_config.vision_feature_layer
        chosen = [output.hidden_states[i] for i in np.atleast_1d(layers)]
        first = 1 if self.hf_config.vision_feature_select_strategy == "default" else 0
        return model.model.multi_modal_projector(torch.cat(chosen, -1)[:, first:])


class LlavaNext(Llava):
    packing_option = "vision_feature_select_strategy"  # the config field that packing depends on

    def merge(
        self, model: transformers.PreTrainedModel, inputs: TileInputs, parts: list[Tensor]
    ) -> Any:
        option = {self.packing_option: getattr(self.hf_config, self.packing_option)}
        packed, _ = model.model.pack_image_features(
            [torch.stack(parts)],
            [inputs["size"]],
            image_newline=model.model.image_newline,
            **option,
        )
        return packed[0]


class LlavaOnevision(LlavaNext):
    packing_option = "vision_aspect_ratio"


class QwenVL(VisionAdapter):
    def max_tile_pixels(self, max_tokens: int) -> int:
        token_side = self._processor.patch_size * self._processor.merge_size
        return int(min(self._processor.size.longest_edge, max_tokens * token_side**2))

    def count_kept_activations(self, patch_pixels: int) -> int:
        return super().count_kept_activations(patch_pixels) + 2 * 3 * patch_pixels  # both frames

    def blank_inputs(self, num_pixels: int) -> list[dict[str, NDArray[Any]]]:
        side = self._processor.patch_size
        merge = self._processor.merge_size
        num_patches = math.ceil(num_pixels**0.5 / (side * merge)) * merge
        pixels = np.zeros((num_patches**2, 3, side, side), np.uint8)
        return [{"pixels": pixels, "grid": np.array([1, num_patches, num_patches])}]

    @cached_property
    def _processor(self) -> "transformers.BaseImageProcessor":
        return load_pretrained(
            self.checkpoint, transformers.Qwen2VLImageProcessor, "image processor"
        )

    def get_image_features(
        self, model: transformers.PreTrainedModel, tiles: list[TileInputs]
    ) -> Any:
        # The tower takes video, so an image is given as several copies of one frame.
        num_frames = self.hf_config.vision_config.temporal_patch_size
        steps = (t["pixels"] if t["pixels"].ndim == 5 else t["pixels"][:, None] for t in tiles)
        patches = torch.cat([step.expand(-1, num_frames, -1, -1, -1) for step in steps])
        frames = patches.transpose(1, 2).flatten(1)
        grids = torch.stack([tile["grid"] for tile in tiles])
        arguments = self.place_grids(model.model.visual, grids, frames.device)
        output = model.model.get_image_features(frames, **arguments, return_dict=True)
        levels = [output.pooler_output, *output.get("deepstack_features", ())]
        return [torch.stack(tile, 1) for tile in zip(*levels, strict=True)]

    def place_grids(self, tower: Any, grids: Tensor, device: torch.device) -> dict[str, Tensor]:
        """Returns the arguments that describe the grids, so that the tower reads nothing back."""
        lengths, indices = index_vision_grids(tower, grids)
        uploaded = {name: upload(tensor.numpy(), device) for name, tensor in indices.items()}
        return {"image_grid_thw": grids, **lengths, **uploaded}


class Qwen25VL(QwenVL):
    overflows_float16 = True  # in its last layer, for large images

    def count_mlp_activations(self) -> int:
        return 3 * int(self.hf_config.vision_config.intermediate_size)  # it is gated


class Glm4v(QwenVL):
    def place_grids(self, tower: Any, grids: Tensor, device: torch.device) -> dict[str, Tensor]:
        # Its position embedding computes with the grids on the device.
        return {"image_grid_thw": upload(grids.numpy(), device)}

    def max_tile_pixels(self, max_tokens: int) -> int:
        # Its limit counts both copies of the frame.
        return int(min(super().max_tile_pixels(max_tokens), self._processor.size.longest_edge // 2))

    def count_mlp_activations(self) -> int:
        return 3 * int(self.hf_config.vision_config.out_hidden_size)


class Gemma4(VisionAdapter):
    unused_modules: tuple[str, ...] = ("audio_tower", "embed_audio")
    num_float32_copies = 3  # for its norms

    @property
    def max_bidirectional_tokens(self) -> int:
        is_bidirectional = getattr(self.hf_config.text_config, "use_bidirectional_attention", None)
        return int(self._processor.max_soft_tokens) if is_bidirectional else 1

    @property
    def head_dim(self) -> int:
        return int(self.hf_config.vision_config.head_dim)

    def max_tile_pixels(self, max_tokens: int) -> int:
        token_side = self._processor.patch_size * self._processor.pooling_kernel_size
        return int(min(max_tokens, self._processor.max_soft_tokens) * token_side**2)

    def count_mlp_activations(self) -> int:
        return 3 * int(self.hf_config.vision_config.intermediate_size)

    def blank_inputs(self, num_pixels: int) -> list[dict[str, NDArray[Any]]]:
        side = self._processor.patch_size
        pool = self._processor.pooling_kernel_size
        positions = np.indices((pool * self._processor.max_soft_tokens, pool)).reshape(2, -1).T
        pixels = np.zeros((len(positions), 3, side, side), np.uint8)
        num_tiles = math.ceil(3 * num_pixels / pixels.size)
        return [{"pixels": pixels, "positions": positions}] * num_tiles

    def fuse_layers(self, linears: LinearFactory, splitter: Splitter) -> None:
        if not gemma4.can_fuse(self.hf_config.vision_config):
            return
        for layer in linears.store.model.base_model.vision_tower.encoder.layers:
            linears.store.release_pages()
            layer.forward = gemma4.Gemma4VisionLayer(layer, linears, splitter)
            del layer.self_attn, layer.mlp

    def get_image_features(
        self, model: transformers.PreTrainedModel, tiles: list[TileInputs]
    ) -> Any:
        """Batches only tiles of one size, as padding would need a mask."""
        features: dict[int, Tensor] = {}
        for size in {len(tile["pixels"]) for tile in tiles}:
            batch = {i: tile for i, tile in enumerate(tiles) if len(tile["pixels"]) == size}
            patches = _stack_pixels(list(batch.values())).movedim(2, -1).flatten(2)
            positions = torch.stack([tile["positions"] for tile in batch.values()])
            output = model.base_model.get_image_features(patches, positions, return_dict=True)
            features |= zip(batch, output.pooler_output, strict=True)
        return [features[i] for i in range(len(tiles))]

    @cached_property
    def _processor(self) -> "transformers.BaseImageProcessor":
        return load_pretrained(
            self.checkpoint, transformers.Gemma4ImageProcessor, "image processor"
        )


class Gemma4Unified(Gemma4):
    """Embeds each token's square of pixels with two products, and has no tower."""

    unused_modules = ("embed_audio",)

    @property
    def head_dim(self) -> int:
        return 64  # it has no attention, so the kernels' check may use any size

    def estimate_bytes_per_pixel(self, dtype: torch.dtype) -> float:
        vision = self.hf_config.vision_config
        per_token = vision.mm_embed_dim * (5 * dtype.itemsize + 4 * self.num_float32_copies)
        return float(per_token / vision.model_patch_size**2 + 3 * (5 + 3 * dtype.itemsize))

    def blank_inputs(self, num_pixels: int) -> list[dict[str, NDArray[Any]]]:
        side = self.hf_config.vision_config.model_patch_size
        pixels = np.zeros((self._processor.max_soft_tokens, 3, side, side), np.uint8)
        positions = np.zeros((len(pixels), 2), np.int64)
        return [{"pixels": pixels, "positions": positions}] * math.ceil(
            3 * num_pixels / pixels.size
        )

    def fuse_layers(self, linears: LinearFactory, splitter: Splitter) -> None:
        """Does nothing, as it has no layers."""
