"""Time eight sequences on four LoRA adapters against the same eight on a server without any.

    python -m benchmarks.adapters [--model Qwen3-VL-8B] [--device cuda] [--quantization int8]

The model has random weights and real widths, in a few layers. Its vocabulary is tiny, so that the
output head, which the adapters leave alone, hides nothing. Each adapter has rank 16 on every linear
layer of the decoder. The two engines take turns.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from timeit import timeit

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks import qwen
from foveal import Sampling, Settings
from foveal.config.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from foveal.config.checkpoint import Checkpoint
from foveal.config.pretrained import load_hf_config, silence_libraries
from foveal.engine.core import EngineCore
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.startup import start_engine
from foveal.models.loading.weights import build_on_meta
from foveal.models.lora.checker import LoraChecker
from foveal.protocol.lora import Lora, PlacedLora

_NUM_ADAPTERS = 4
_NUM_SEQUENCES = 8
_RANK = 16
_PROMPT_TOKENS = 32
_PREFILL_TOKENS = 512
_NUM_STEPS = 5
_request_ids = count()


def write_lora(folder: Path, checkpoint: Checkpoint, settings: Settings) -> Lora:
    """Saves a random adapter in PEFT's format, and returns it as a request would carry it."""
    model = build_on_meta(load_hf_config(checkpoint), torch.float32)
    in_decoder = set(model.get_decoder().modules())
    tensors = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and module in in_decoder:
            prefix = f"base_model.model.{name}"
            tensors[f"{prefix}.lora_A.weight"] = 0.02 * torch.randn(_RANK, module.in_features)
            tensors[f"{prefix}.lora_B.weight"] = 0.02 * torch.randn(module.out_features, _RANK)
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    return LoraChecker(settings, checkpoint).check(Adapter.read(folder.name, folder))


def submit(engine: EngineCore, num_tokens: int, lora: Lora | None, max_tokens: int | None) -> None:
    request_id = next(_request_ids)
    prompt = replace(qwen.make_prompt(np.random.default_rng(request_id), num_tokens), lora=lora)
    engine.add_request(EngineCoreRequest(request_id, prompt, Sampling(max_tokens=max_tokens)))


def prefill(engine: EngineCore, lora: Lora | None) -> None:
    submit(engine, _PREFILL_TOKENS, lora, max_tokens=1)
    while engine.has_work:
        engine.step()


def start_decoding(engine: EngineCore, loras: Sequence[Lora | None]) -> Callable[[], None]:
    """Returns a function that runs some decode steps, in each of which every sequence has a row."""

    def decode() -> None:
        for _ in range(_NUM_STEPS):
            assert sum(len(output.tokens) for output in engine.step().outputs) == _NUM_SEQUENCES

    for number in range(_NUM_SEQUENCES):
        submit(engine, _PROMPT_TOKENS, loras[number % len(loras)], max_tokens=None)
    timeit(engine.step, number=_NUM_SEQUENCES)
    return decode


def compare(base: Callable[[], None], adapted: Callable[[], None], num_rounds: int) -> float:
    """Returns the median of the adapted work's rate, as a fraction of the base's."""
    ratios = [timeit(base, number=1) / timeit(adapted, number=1) for _ in range(num_rounds)]
    return round(statistics.median(ratios), 3)


def time_swap(engine: EngineCore, lora: Lora) -> float:
    started = time.perf_counter()
    engine.runner.require_lora(PlacedLora(lora, 1))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=qwen.SHAPES, default="Qwen3-VL-8B")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    plain = Settings(
        load_format="dummy",
        device=args.device,
        quantization=args.quantization,
        kv_cache_tokens=8192,
        num_speculative_tokens=0,
        limit_mm_per_prompt=0,
    )
    with_slots = replace(plain, enable_lora=True, max_loras=_NUM_ADAPTERS, max_lora_rank=_RANK)
    silence_libraries()
    with tempfile.TemporaryDirectory() as temporary:
        text = {"num_hidden_layers": args.layers, "vocab_size": 1024}
        tower = qwen.NARROW_TOWER | {"depth": 1}
        checkpoint = qwen.write_checkpoint(Path(temporary), args.model, text, tower)
        folders = [Path(temporary, str(number)) for number in range(_NUM_ADAPTERS)]
        loras = [write_lora(folder, checkpoint, with_slots) for folder in folders]
        base, _ = start_engine(plain, checkpoint)
        adapted, ready = start_engine(with_slots, checkpoint)
        print(ready.summary.splitlines()[0])

        swap_seconds = statistics.median(time_swap(adapted, lora) for lora in loras)
        prefills = partial(prefill, base, None), partial(prefill, adapted, loras[0])
        figures = {"prefill": compare(*prefills, num_rounds=5)}
        decodes = start_decoding(base, [None]), start_decoding(adapted, loras)
        figures["decode"] = compare(*decodes, args.rounds)
        figures["swap_ms_per_layer"] = round(1e3 * swap_seconds / args.layers, 1)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
