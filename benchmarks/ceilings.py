"""How near the CPU's own limits a first token and a decode step come, in one mode.

    python -m benchmarks.ceilings [--model FOLDER] [--dtype bfloat16] [--quantization int8]

The limits are measured in turn with the work, since a shared machine's speed drifts.
"""

import argparse
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from timeit import timeit
from typing import Any
from unittest.mock import patch

import torch
import transformers

from benchmarks.race import new_photo
from foveal import Sampling, Settings
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.runner import platform
from foveal.engine.startup import start_engine
from foveal.kernels.cpu import CpuKernels
from foveal.kernels.cpu.linear import PackedLinear
from foveal.service.input_processor import load_processor
from tests.engines import make_prompts
from tests.helpers import ask, image

NUM_ROUNDS = 3
NUM_STEPS = 30
ROWS = 1024
SIDE = 3072


def onednn_product(settings: Settings) -> Callable[[], object]:
    """Returns oneDNN's product on a prepacked weight, in the arithmetic that this mode uses."""
    x = torch.randn(ROWS, SIDE)
    weight = torch.randn(SIDE, SIDE)
    if settings.quantization in ("int8", "int4"):
        x = (x * 20 + 64).clamp(0, 127).byte()
        weight = (weight * 20).char()
        packed = torch.ops.onednn.qlinear_prepack(weight, list(x.shape))
        scaling = torch.ones(SIDE), torch.zeros(SIDE, dtype=torch.int64)
        options = None, 1.0, 0, torch.float32, "none", [], ""
        return partial(torch.ops.onednn.qlinear_pointwise, x, 1.0, 0, packed, *scaling, *options)
    if settings.dtype == "bfloat16" or settings.quantization:
        x = x.bfloat16()
        weight = weight.bfloat16()
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, ROWS)
    return partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], "")


class Meter:
    """Times each kernel, and counts the products' operations and the bytes of their weights."""

    def __init__(self) -> None:
        """Comes before the engine, whose layers keep the method that they were made with."""
        self.seconds = Counter[str]()
        self.operations = 0
        self.weight_bytes = 0
        run = CpuKernels._run
        multiply = PackedLinear.__call__

        def timed(kernels: CpuKernels, function: Any, *args: Any, **options: Any) -> None:
            started = time.perf_counter()
            run(kernels, function, *args, **options)
            self.seconds[function.__name__] += time.perf_counter() - started
            if function.__name__ == "matmul":
                self.weight_bytes += sum(array.nbytes for array in args[3:7])
            elif function.__name__ == "attend":
                queries = args[1]
                key_start_loc = args[6]
                mean_keys = int(key_start_loc[-1]) // (len(key_start_loc) - 1)
                self.operations += 4 * queries.size * mean_keys

        def counted(linear: PackedLinear, x: torch.Tensor, *args: Any) -> torch.Tensor:
            out = multiply(linear, x, *args)
            self.operations += 2 * out.numel() * x.shape[1] if x.ndim == 2 else 0
            return out

        CpuKernels._run = timed
        PackedLinear.__call__ = counted

    def watch(self, work: Callable[[], object]) -> float:
        self.seconds = Counter[str]()
        self.operations = 0
        self.weight_bytes = 0
        return timeit(work, number=1)


def report(name: str, unit: str, rates: list[tuple[float, float]]) -> None:
    ours, limit = (statistics.median(column) / 1e9 for column in zip(*rates, strict=True))
    fraction = statistics.median(ours / limit for ours, limit in rates)
    print(f"{name}: {ours:.1f} {unit} against {limit:.1f}, {fraction:.0%}")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.ceilings", description=__doc__.split("\n")[0]
    )
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization")
    fixed = {"device": "cpu", "max_model_len": 4096, "num_speculative_tokens": 0}
    settings = Settings(**vars(parser.parse_args()), **fixed)
    transformers.logging.disable_progress_bar()
    platform.tune_process()
    processor = load_processor(settings)
    processor.family.checkpoint.fetch_weights()
    meter = Meter()
    engine, ready = start_engine(settings, processor.family.checkpoint)
    runner = engine.runner
    block = torch.ones(2**27)
    multiply = onednn_product(settings)
    runner.encoder_runner.slicer.seconds = math.inf
    print(ready.summary.splitlines()[0])

    def first_token() -> None:
        while not any(output.tokens for output in engine.step().outputs):
            pass

    def peak() -> float:
        return 8 * 2 * ROWS * SIDE**2 / timeit(multiply, number=8)

    products = []
    reads = []
    spent = Counter[str]()
    for number in range(NUM_ROUNDS):
        (prompt,) = make_prompts(processor, ask(image(new_photo()), "Describe this image."))
        engine.add_request(EngineCoreRequest(number, prompt, Sampling()))
        before = peak()
        seconds = meter.watch(first_token)
        products.append((meter.operations / seconds, (before + peak()) / 2))
        spent += meter.seconds + Counter({"Python and torch": seconds - meter.seconds.total()})
        with patch.object(runner, "graphs", None):  # whose kernels could not be watched
            meter.watch(engine.step)
        fraction = len(prompt.token_ids) / ready.cache_config.num_tokens
        num_bytes = meter.weight_bytes + fraction * sum(
            t.nbytes for own in runner.caches for t in own
        )
        for _ in range(3):
            ours = NUM_STEPS * num_bytes / timeit(engine.step, number=NUM_STEPS)
            reads.append((ours, 10 * block.nbytes / timeit(block.sum, number=10)))
        engine.abort_request(number)
    report("A whole first token, against oneDNN's product", "G operations/s", products)
    print("  ", ", ".join(f"{name} {s / spent.total():.0%}" for name, s in spent.most_common(6)))
    report("Decoding, against torch's sum of 512 MiB", "GB/s", reads)


if __name__ == "__main__":
    main()
