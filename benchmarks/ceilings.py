"""How near the CPU's own limits the default model runs, and where a decode step's time goes.

    python -m benchmarks.ceilings [--quantization int8]

The limits are measured in turn with the work, since a shared machine's speed drifts.
"""

import argparse
import cProfile
import math
import pstats
import statistics
from collections.abc import Callable
from functools import partial
from timeit import repeat, timeit
from typing import Any

import torch
import transformers

from benchmarks.gpu import count_step_weights
from foveal import Sampling, Settings
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.runner import platform
from foveal.engine.startup import start_engine
from foveal.models.layers.linear import LinearFactory
from foveal.service.input_processor import load_processor
from tests.engines import make_prompts
from tests.helpers import ask, image, picture

NUM_ROUNDS, NUM_STEPS, CONTEXT, ROWS, SIDE = 9, 20, 800, 1024, 3072


def tile_operations(vision: Any) -> int:
    """Counts the operations in the encoder's layers, which are 99% of a tile's."""
    patches, width = (vision.image_size // vision.patch_size) ** 2, vision.hidden_size
    per_patch = 4 * width * (2 * width + vision.intermediate_size + patches)
    return vision.num_hidden_layers * patches * per_patch


def fastest_product(quantization: str | None) -> tuple[str, Callable[[], object]]:
    """Returns the quickest of torch's large products in this precision, and its name.

    On AMD CPUs `x @ w.T` reaches under half of oneDNN's rate, so it alone is no limit.
    """
    x, weight = torch.randn(ROWS, SIDE), torch.randn(SIDE, SIDE)
    if quantization:
        x, weight = (x * 20 + 64).clamp(0, 127).byte(), (weight * 20).char()
        packed = torch.ops.onednn.qlinear_prepack(weight, list(x.shape))
        scaling = torch.ones(SIDE), torch.zeros(SIDE, dtype=torch.int64)
        options = None, 1.0, 0, torch.float32, "none", [], ""
        product = partial(torch.ops.onednn.qlinear_pointwise, x, 1.0, 0, packed, *scaling, *options)
        return "oneDNN's 8-bit product", product
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, ROWS)
    products = {
        "x @ w.T": lambda: x @ weight.T,
        "oneDNN's float32 product": partial(
            torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""
        ),
    }
    return min(products.items(), key=lambda named: min(repeat(named[1], number=1, repeat=5)))


def report(name: str, unit: str, rates: list[tuple[float, float]]) -> None:
    ours, limit = (statistics.median(column) / 1e9 for column in zip(*rates, strict=True))
    fraction = statistics.median(ours / limit for ours, limit in rates)
    print(f"{name}: {ours:.1f} {unit} against {limit:.1f}, {fraction:.0%}")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quantization")
    settings = Settings(device="cpu", quantization=parser.parse_args().quantization)
    transformers.logging.disable_progress_bar()
    platform.tune_process()
    processor = load_processor(settings)
    processor.family.checkpoint.fetch_weights()
    engine, _ = start_engine(settings, processor.family.checkpoint)
    engine.runner.encoder_runner.slicer.seconds = math.inf
    photo, text = make_prompts(processor, ask(image(picture(), "low")), ask("a " * CONTEXT))

    operations = tile_operations(processor.family.hf_config.vision_config)
    encode = partial(engine.runner.encoder_runner.encoder.encode, [photo.tiles[0].tile])
    name, multiply = fastest_product(settings.quantization)
    rates = [
        (
            operations / timeit(encode, number=1),
            10 * 2 * ROWS * SIDE**2 / timeit(multiply, number=10),
        )
        for _ in range(NUM_ROUNDS)
    ]
    report(f"The encoder, against {name}", "G operations/s", rates)

    model_config, kernels = engine.runner.config, engine.runner.kernels
    cache = kernels.allocate_kv_cache(model_config.attention_spec, CONTEXT // 16)
    num_bytes = count_step_weights(model_config) * LinearFactory(
        kernels, settings.quantization
    ).itemsize(torch.bfloat16)
    num_bytes += len(model_config.layer_types) * sum(half.nbytes for half in cache)
    block = torch.ones(2**27)
    engine.add_request(EngineCoreRequest(0, text, Sampling()))
    timeit(engine.step, number=5)
    rates = [
        (
            NUM_STEPS * num_bytes / timeit(engine.step, number=NUM_STEPS),
            5 * block.nbytes / timeit(block.sum, number=5),
        )
        for _ in range(NUM_ROUNDS)
    ]
    report("Decoding, against torch's sum of 512 MiB", "GB/s", rates)

    with cProfile.Profile() as profile:
        timeit(engine.step, number=100)
    stats = pstats.Stats(profile)
    own = (row for (path, *_), row in stats.stats.items() if path.endswith("kernels/cpu/graph.py"))
    native = sum(row[2] for row in own)
    rest = stats.total_tt - native
    print(f"A profiled step: kernels {10 * native:.1f} ms, Python {10 * rest:.1f} ms")


if __name__ == "__main__":
    main()
