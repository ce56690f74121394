"""Measure, without a GPU, the work that the host would do for one.

    python -m benchmarks.host [--json]

The real engine decodes 128 sequences at Qwen2.5-VL's vocabulary, with narrow layers. Every torch
operation passes through a dispatch mode that takes its arithmetic off the clock, and a graph's
replay is skipped. What remains is the Python, and a dispatch in place of each launch.

It also gives the figures of `benchmarks.streaming` and `benchmarks.launches`.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from benchmarks import qwen
from foveal import Sampling, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine.core import EngineCore
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.startup import start_engine
from foveal.kernels.reference import Kernels
from foveal.protocol.prompt import Prompt

NUM_ROWS = 128
NUM_PROMPT_TOKENS = 1024
STEPS_PER_ROUND = 6
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "penalised": {"temperature": 1e-6, "repetition_penalty": 1.05},  # Qwen2.5-VL's own defaults
}
aten = torch.ops.aten
_READS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2)
_INDEXING = (aten.index, aten.index_put, aten.index_put_)


class Meter(TorchDispatchMode):
    """Adds up the device's time, and counts the times that the host would wait for it."""

    def __init__(self) -> None:
        super().__init__()
        self.device_seconds = 0.0
        self.num_syncs = 0
        self._overhead = 0.0
        self._results: dict[Any, Any] = {}

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.perf_counter()
        self.num_syncs += op.overloadpacket in _READS or (
            op.overloadpacket in _INDEXING
            and any(i is not None and i.dtype == torch.bool for i in args[1])
        )
        shapes = [arg.shape for arg in args if isinstance(arg, torch.Tensor)]
        # A pass over the logits or over every row's tokens is made once, and its result reused. It
        # would empty the CPU's caches, which a GPU's work does not.
        is_wide = any(len(shape) == 2 and shape.numel() > 2**16 for shape in shapes)
        key = op, *(shape[:1] for shape in shapes)
        if not is_wide or (op.is_view and op.overloadpacket is not aten.to):  # `to` may copy
            result = op(*args, **kwargs or {})
        elif key in self._results:
            result = self._results[key]
        else:
            result = self._results[key] = op(*args, **kwargs or {})
        self.device_seconds += time.perf_counter() - started
        if op.is_view:
            self.device_seconds += self._overhead
        return result

    def calibrate(self) -> None:
        """Learns what this mode adds to a view, which launches nothing and so is not charged."""
        view = partial(torch.zeros(1).select, 0, 0)
        plain = timeit(view, number=5000)
        with self:
            self._overhead = (timeit(view, number=5000) - self.device_seconds - plain) / 5000

    def as_graph(self, step: Callable[[], Any]) -> Callable[[], Any]:
        """Returns a replay that does nothing while this mode is on."""
        output = step()
        return lambda: output if _get_current_dispatch_mode() else step()


class CopyCounter(TorchFunctionMode):
    """Counts the blocking copies, which on a CPU do nothing and never reach the dispatcher."""

    def __init__(self, meter: Meter) -> None:
        super().__init__()
        self._meter = meter

    def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.__name__
        options = kwargs or {}
        names_device = "device" in options or any(isinstance(arg, torch.device) for arg in args)
        is_copy = name in ("tolist", "numpy", "cpu", "new_tensor")
        is_copy |= name in ("tensor", "as_tensor", "to") and names_device
        is_copy |= name in ("__getitem__", "__setitem__") and isinstance(args[1], list)
        self._meter.num_syncs += is_copy and not options.get("non_blocking")
        return op(*args, **options)


def start_decoding(checkpoint: Checkpoint, sampling: dict[str, float]) -> EngineCore:
    """Returns an engine in which every row decodes."""
    settings = Settings(
        load_format="dummy",
        device="cpu",
        kernels="reference",
        max_num_seqs=NUM_ROWS,
        max_num_batched_tokens=8192,
        max_model_len=2048,
        kv_cache_tokens=2**18,
    )
    engine, _ = start_engine(settings, checkpoint)
    for number, row in enumerate(torch.randint(3, 150_000, (NUM_ROWS, NUM_PROMPT_TOKENS)).tolist()):
        engine.add_request(EngineCoreRequest(number, Prompt(tuple(row)), Sampling(**sampling)))
    for _ in range(NUM_ROWS * NUM_PROMPT_TOKENS // 8000 + 3):
        engine.step()
    return engine


def time_step(engine: EngineCore, meter: Meter) -> float:
    """Returns the host's milliseconds in one step."""
    meter.device_seconds = 0
    started = time.perf_counter()
    report = engine.step()
    seconds = time.perf_counter() - started - meter.device_seconds
    if report.num_running != NUM_ROWS:
        sys.exit(f"Only {report.num_running} of {NUM_ROWS} rows are still decoding.")
    return 1e3 * seconds


def measure_steps(checkpoint: Checkpoint, num_rounds: int) -> dict[str, float]:
    """Makes this process's kernels and tensors pass for a GPU's, for good, and times the steps."""
    torch.set_num_threads(1)
    meter = Meter()
    Kernels.graph_sizes = lambda *_: [1, 2, 4, NUM_ROWS]
    Kernels.capture = lambda _, step: meter.as_graph(step)
    Kernels.is_asynchronous = True
    engines = {name: start_decoding(checkpoint, sampling) for name, sampling in SAMPLINGS.items()}
    torch.Tensor.is_cpu = False  # so that the sampler takes its GPU path
    meter.calibrate()
    gc.freeze()  # as the engine's process does

    times: dict[str, list[float]] = defaultdict(list)
    syncs = []
    with meter:
        for _ in range(num_rounds):
            for name, engine in engines.items():
                time_step(engine, meter)  # which finds the other engine's data in the caches
                times[name] += [time_step(engine, meter) for _ in range(STEPS_PER_ROUND)]
                meter.num_syncs = 0
                with CopyCounter(meter):
                    engine.step()
                syncs.append(meter.num_syncs)
    figures = {f"{name}_ms": round(statistics.median(own), 2) for name, own in times.items()}
    return figures | {"syncs_per_step": max(syncs)}


def count_tower_attention_calls(checkpoint: Checkpoint) -> int:
    """Counts the calls for one 1120x1120 image, in a tower of the real depth and windows."""
    settings = Settings(load_format="dummy", device="cpu", kernels="reference")
    runner = start_engine(settings, checkpoint)[0].runner
    encoder = runner.encoder_runner.encoder
    encoder.splitter.max_flops = sys.maxsize  # as on a GPU
    (placed,) = qwen.make_prompt(np.random.default_rng(), 1, (40, 40)).tiles
    kernels = runner.kernels
    with patch.object(kernels, "encoder_attention", wraps=kernels.encoder_attention) as attend:
        encoder.encode([placed.tile])
    return attend.call_count


def run_module(name: str, *args: str) -> dict[str, float]:
    """Returns another benchmark's figures. It needs a process in which torch is unchanged."""
    figures: dict[str, float]
    figures = json.loads(subprocess.check_output([sys.executable, "-m", name, *args]))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = qwen.NARROW_TEXT | {"num_hidden_layers": 1}
        checkpoint = qwen.write_checkpoint(Path(folder), "Qwen2.5-VL-7B", text, qwen.NARROW_TOWER)
        num_calls = count_tower_attention_calls(checkpoint)
        figures = measure_steps(checkpoint, args.rounds) | {"tower_attention_calls": num_calls}
    figures |= run_module("benchmarks.launches")
    figures |= run_module("benchmarks.streaming", "--rounds", str(min(args.rounds, 3)))
    lines = [f"{name}: {value}" for name, value in figures.items()]
    print(json.dumps(figures) if args.json else "\n".join(lines))


if __name__ == "__main__":
    main()
