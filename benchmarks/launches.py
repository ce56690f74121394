"""Count what an engine that is ready would still compile on a GPU, and how often it would wait.

    python -m benchmarks.launches

Models of real widths start on a pretend H100, with few layers, experts and words. They then serve
mixed traffic. Nothing is computed, and Triton's own binder says when a kernel is a new one.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "0"  # read when the kernels are defined

from unittest.mock import patch

import numpy as np

from benchmarks import qwen
from benchmarks.gpu.workbench import generate
from foveal import Settings
from foveal.engine.core import EngineCore
from foveal.engine.runner.graphs import DecodeGraphs
from foveal.engine.startup import start_engine
from foveal.kernels import checks
from tests.pretend_gpu import pretend_gpu

_FEW = {"num_hidden_layers": 1, "vocab_size": 8192}
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELS = {  # the shape, what is changed in its decoder and its config, and the settings
    "dense": ("Qwen3-VL-8B", _FEW, {}, {}),
    "FP8 experts": (
        "Qwen3-VL-30B-A3B",
        _FEW | {"num_experts": 16},
        {"quantization_config": _FP8},
        {},
    ),
    "int8": ("Qwen3-VL-8B", _FEW, {}, {"quantization": "int8"}),
}
_SAMPLING = {"max_tokens": 3, "temperature": 0.7, "top_k": 20, "top_p": 0.8}
_PATCH = 16


def serve_mixed_traffic(engine: EngineCore, rng: np.random.Generator) -> None:
    """Sends prompts and batches of sizes on both sides of every kernel's thresholds."""
    for length in (1, 9, 16, 17, 33, 48, 65, 129, 257, 400):
        generate(engine, [qwen.make_prompt(rng, length)], **_SAMPLING)
    for grid in ((2, 3), (6, 8), (15, 20)):
        generate(engine, [qwen.make_prompt(rng, 5, grid, _PATCH)], **_SAMPLING)
    for count in (3, 33, 70):
        prompts = [qwen.make_prompt(rng, 2 + i % 7) for i in range(count)]
        generate(engine, prompts, **_SAMPLING, logprobs=True, presence_penalty=1)


def count(name: str, folder: Path) -> tuple[int, int]:
    """Returns the late compiles in mixed traffic, and the waits in a step that encodes an image."""
    shape, text, config, options = MODELS[name]
    checkpoint = qwen.write_checkpoint(folder, shape, text, {"depth": 1}, config)
    settings = Settings(load_format="dummy", max_model_len=2048, kv_cache_tokens=8192, **options)
    rng = np.random.default_rng(0)
    # The start-up checks still launch everything, but there are no numbers to compare.
    with (
        pretend_gpu(gib=16) as card,
        patch.object(checks, "_compare", lambda kernels, exercise, _: [*exercise(kernels)]),
        patch.object(DecodeGraphs, "_measure_error", lambda *_: 0.0),
    ):
        engine, _ = start_engine(settings, checkpoint)
        at_start = set(card.compiled)
        card.waits.clear()
        card.num_event_waits = 0
        generate(engine, [qwen.make_prompt(rng, 20, (12, 16), _PATCH)], max_tokens=1)
        num_waits = len(card.waits) + card.num_event_waits
        serve_mixed_traffic(engine, rng)
    late = card.compiled.keys() - at_start
    for line in [*card.waits, *(f"{card.compiled[key]} compiled {key}" for key in late)]:
        print(f"{name}: {line}", file=sys.stderr)
    return len(late), num_waits


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        counts = [count(name, Path(folder, name)) for name in MODELS]
    num_compiles, num_waits = map(max, zip(*counts, strict=True))
    print(json.dumps({"compiles_after_ready": num_compiles, "syncs_per_image_step": num_waits}))


if __name__ == "__main__":
    main()
