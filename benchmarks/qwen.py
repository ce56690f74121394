"""Checkpoints without weights in the shapes of real Qwen models, and prompts for them."""

from pathlib import Path
from typing import Any

import numpy as np
import transformers

from foveal.config.checkpoint import Checkpoint
from foveal.protocol.prompt import PreparedImage, Prompt, Tile

IMAGE_TOKEN = 1
IMAGE_START = 2
_TEXT = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_TEXT += ("num_key_value_heads", "head_dim", "vocab_size", "max_position_embeddings")
_TOWER = ("depth", "hidden_size", "intermediate_size", "num_heads", "patch_size")
_QWEN2_TOWER = (32, 1280, 3420, 16, 14)
_QWEN3_TOWER = (27, 1152, 4304, 16, 16)
SHAPES = {
    "Qwen2.5-VL-3B": ("qwen2_5_vl", (36, 2048, 11008, 16, 2, 128, 151936, 128000), _QWEN2_TOWER),
    "Qwen2.5-VL-7B": ("qwen2_5_vl", (28, 3584, 18944, 28, 4, 128, 152064, 128000), _QWEN2_TOWER),
    "Qwen3-VL-8B": ("qwen3_vl", (36, 4096, 12288, 32, 8, 128, 151936, 262144), _QWEN3_TOWER),
    "Qwen3-VL-30B-A3B": (
        "qwen3_vl_moe",
        (48, 2048, 6144, 32, 4, 128, 151936, 262144),
        _QWEN3_TOWER,
    ),
    "Qwen3.5-4B": ("qwen3_5", (32, 2560, 9216, 16, 4, 256, 248320, 262144), _QWEN3_TOWER),
    "Qwen3.5-9B": ("qwen3_5", (32, 4096, 12288, 16, 4, 256, 248320, 262144), _QWEN3_TOWER),
}
NARROW = {"hidden_size": 32, "intermediate_size": 64}
NARROW_TEXT = NARROW | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
NARROW_TOWER = NARROW | {"num_heads": 2}


def write_checkpoint(
    folder: Path,
    name: str,
    text: dict[str, Any] | None = None,
    tower: dict[str, Any] | None = None,
    config: dict[str, Any] | None = None,
) -> Checkpoint:
    """Writes a checkpoint that loads with `load_format="dummy"`.

    `text` and `tower` replace some of the real sizes, and `config` adds entries at the top level.
    """
    model_type, text_sizes, tower_sizes = SHAPES[name]
    text = dict(zip(_TEXT, text_sizes, strict=True)) | (text or {})
    tower = dict(zip(_TOWER, tower_sizes, strict=True)) | (tower or {})
    depth = tower["depth"]
    fraction = 0.25 if text["head_dim"] == 256 else 1
    eighth = int(text["head_dim"] * fraction) // 16
    rope = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": fraction}
    text["rope_parameters"] = rope | {"mrope_section": [2 * eighth, 3 * eighth, 3 * eighth]}
    tower["out_hidden_size"] = text["hidden_size"]
    if model_type == "qwen2_5_vl":
        tower["fullatt_block_indexes"] = list(range(depth - 1, 0, -8))
    elif model_type.startswith("qwen3_vl"):
        tower["deepstack_visual_indexes"] = sorted({depth * i // 27 for i in (8, 16, 24)})
    else:
        layers = range(text["num_hidden_layers"], 0, -1)
        text["layer_types"] = [
            "full_attention" if i % 4 == 1 else "linear_attention" for i in layers
        ]
    if model_type.endswith("moe"):
        text = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768} | text
    transformers.AutoConfig.for_model(
        model_type,
        text_config=text | {"bos_token_id": None, "eos_token_id": None},
        vision_config=tower,
        image_token_id=IMAGE_TOKEN,
        vision_start_token_id=IMAGE_START,
        tie_word_embeddings=name in ("Qwen2.5-VL-3B", "Qwen3.5-4B"),
        **config or {},
    ).save_pretrained(folder)
    side = tower["patch_size"]
    size = {"shortest_edge": 16 * side**2, "longest_edge": 16384 * (2 * side) ** 2}
    transformers.Qwen2VLImageProcessor(patch_size=side, size=size).save_pretrained(folder)
    return Checkpoint.find(str(folder))


def make_prompt(
    rng: np.random.Generator, num_text: int, grid: tuple[int, int] | None = None, patch: int = 14
) -> Prompt:
    """Returns a random image of `grid` tokens, if one is given, and then random text."""
    text = rng.integers(3, 60, num_text).tolist()
    if not grid:
        return Prompt(tuple(text))
    count = grid[0] * grid[1]
    middle = np.full((1, 1, 1), 127.5, np.float32)
    pixels = rng.integers(0, 256, (4 * count, 3, patch, patch), np.uint8)
    inputs = {
        "pixels": pixels,
        "mean": middle,
        "std": middle,
        "grid": [1, 2 * grid[0], 2 * grid[1]],
    }
    image = PreparedImage("", (Tile.of(inputs, count),), np.indices((1, *grid)).reshape(3, -1))
    return Prompt((IMAGE_START, *[IMAGE_TOKEN] * count, *text), (image,), (np.arange(count) + 1,))
