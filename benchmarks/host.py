"""Measure, without a GPU, the work that the host would do for one.

    python -m benchmarks.host [--json] [--release FOLDER]

The real engine decodes 128 sequences at Qwen2.5-VL's vocabulary, with narrow layers. Every torch
operation passes through a dispatch mode that takes its arithmetic off the clock, and a graph's
replay is skipped. What remains is the Python, and a dispatch in place of each launch.
`--release` names a checkout of f8b1f77, whose engine then takes turns with this one.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from timeit import timeit
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

NUM_ROWS, NUM_PROMPT_TOKENS, STEPS_PER_ROUND = 128, 1024, 6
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
        self.device_seconds, self.num_syncs, self._overhead = 0.0, 0, 0.0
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
        elif (result := self._results.get(key)) is None:
            result = self._results[key] = op(*args, **kwargs or {})
        self.device_seconds += time.perf_counter() - started + self._overhead * op.is_view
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
        name, options = op.__name__, kwargs or {}
        names_device = "device" in options or any(isinstance(arg, torch.device) for arg in args)
        is_copy = name in ("tolist", "numpy", "cpu", "new_tensor")
        is_copy |= name in ("tensor", "as_tensor", "to") and names_device
        is_copy |= name in ("__getitem__", "__setitem__") and isinstance(args[1], list)
        self._meter.num_syncs += is_copy and not options.get("non_blocking")
        return op(*args, **options)


def start_decoding(folder: str, meter: Meter, sampling: dict[str, float]) -> Callable[[], Any]:
    """Starts the foveal that this process imports, and returns `step` once every row decodes."""
    from foveal import Sampling, Settings
    from foveal.kernels.reference import Kernels

    Kernels.graph_sizes = lambda *_: [1, 2, 4, NUM_ROWS]
    Kernels.capture = Kernels.record = lambda _, step: meter.as_graph(step)
    Kernels.is_asynchronous = True
    usual = {"load_format": "dummy", "device": "cpu", "kernels": "reference"}
    sizes = {"max_num_batched_tokens": 8192, "max_model_len": 2048, "kv_cache_tokens": 2**18}
    settings = Settings(**usual, **sizes, max_num_seqs=NUM_ROWS)
    if find_spec("foveal.protocol"):
        from foveal.config.checkpoint import Checkpoint
        from foveal.engine.messages import EngineCoreRequest as Request
        from foveal.engine.startup import start_engine
        from foveal.protocol.prompt import Prompt

        engine, _ = start_engine(settings, Checkpoint.find(folder))
        add = engine.add_request
    else:
        from foveal.checkpoint import Checkpoint
        from foveal.engine.loader import load_engine
        from foveal.prompt import Prompt

        from foveal.engine.messages import Request

        engine, _ = load_engine(settings, Checkpoint.find(folder))
        add = engine.add
    for number, row in enumerate(torch.randint(3, 150_000, (NUM_ROWS, NUM_PROMPT_TOKENS)).tolist()):
        add(Request(number, Prompt(tuple(row)), Sampling(**sampling)))
    for _ in range(NUM_ROWS * NUM_PROMPT_TOKENS // 8000 + 3):
        engine.step()
    return engine.step


def serve_rounds(folder: str) -> None:
    """Runs in a child process, and measures a round of steps for each line of its input."""
    torch.set_num_threads(1)
    meter = Meter()
    steps = {name: start_decoding(folder, meter, own) for name, own in SAMPLINGS.items()}
    torch.Tensor.is_cpu = False  # so that the sampler takes its GPU path
    meter.calibrate()
    gc.freeze()  # as the engine's process does
    for _ in sys.stdin:
        figures: dict[str, list[float]] = defaultdict(list)
        with meter:
            # An engine's steps follow each other, as in use, so the other's leave its caches alone.
            for name, step in (pair for pair in steps.items() for _ in range(STEPS_PER_ROUND)):
                meter.device_seconds, started = 0, time.perf_counter()
                report = step()
                seconds = time.perf_counter() - started - meter.device_seconds
                if report.num_running != NUM_ROWS:
                    sys.exit(f"Only {report.num_running} of {NUM_ROWS} rows are still decoding.")
                figures[f"{name}_ms"].append(1e3 * seconds)
            for step in steps.values():
                meter.num_syncs = 0
                with CopyCounter(meter):
                    step()
                figures["syncs"].append(meter.num_syncs)
        print(json.dumps(figures), flush=True)


def measure_steps(folder: Path, trees: list[Path], num_rounds: int) -> list[dict[str, list[float]]]:
    """Returns each tree's figures. The trees take turns, since a machine's speed drifts."""
    command = [sys.executable, "-P", __file__, "--child", str(folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    results: list[dict[str, list[float]]] = [defaultdict(list) for _ in trees]
    with ExitStack() as stack:
        children = [
            stack.enter_context(
                subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(tree)}, **pipes)
            )
            for tree in trees
        ]
        for number in range(num_rounds + 1):
            for child, own in zip(children, results, strict=True):
                print(file=child.stdin, flush=True)
                for name, values in json.loads(child.stdout.readline()).items():
                    own[name] += values if number else []  # the others were starting in round 0
    return results


def count_tower_attention_calls(checkpoint: Any) -> int:
    """Counts the calls for one 1120x1120 image, in a tower of the real depth and windows."""
    import numpy as np

    from benchmarks import qwen
    from foveal import Settings
    from foveal.engine.startup import start_engine

    settings = Settings(load_format="dummy", device="cpu", kernels="reference")
    runner = start_engine(settings, checkpoint)[0].runner
    encoder, tiles = (
        runner.encoder_runner.encoder,
        qwen.make_prompt(np.random.default_rng(), 1, (40, 40)).tiles,
    )
    encoder.splitter.max_flops = sys.maxsize  # as on a GPU
    with patch.object(
        runner.kernels, "encoder_attention", wraps=runner.kernels.encoder_attention
    ) as attend:
        encoder.encode([tiles[0].tile])
    return attend.call_count


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.host", description=__doc__.split("\n")[0]
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--release", type=Path, metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return serve_rounds(args.child)
    if args.release and not (args.release / "foveal/engine/loader.py").exists():
        parser.error(
            f"{args.release} is not a checkout of f8b1f77; use git worktree add FOLDER f8b1f77"
        )

    from benchmarks import qwen

    with tempfile.TemporaryDirectory() as folder:
        text = qwen.NARROW_TEXT | {"num_hidden_layers": 1}
        checkpoint = qwen.write_checkpoint(Path(folder), "Qwen2.5-VL-7B", text, qwen.NARROW_TOWER)
        trees = [Path(__file__).parents[1], *filter(None, [args.release])]
        results = measure_steps(Path(folder), [tree.resolve() for tree in trees], args.rounds)
        figures = {
            f"{prefix}{name}_ms": round(statistics.median(own[f"{name}_ms"]), 2)
            for prefix, own in zip(("", "release_"), results, strict=False)
            for name in SAMPLINGS
        }
        figures["syncs_per_step"] = max(results[0]["syncs"])
        figures["tower_attention_calls"] = count_tower_attention_calls(checkpoint)
    lines = (f"{name}: {value}" for name, value in figures.items())
    return print(json.dumps(figures) if args.json else "\n".join(lines))


if __name__ == "__main__":
    main()
