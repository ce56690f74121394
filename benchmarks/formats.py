"""What each weight format and cache type gains over bfloat16 weights, on random weights.

    python -m benchmarks.formats FOLDER [--only WORD]

The folder has a dense model's config, tokenizer and processor. Each variant's engine takes turns
with one whose weights take all 16 bits, down to single decode steps, since a shared machine's
speed drifts.
"""

import argparse
import gc
import statistics
from collections.abc import Iterator
from timeit import timeit
from typing import Any
from unittest.mock import patch

import numpy as np
import transformers

from benchmarks.race import new_photo
from foveal import Sampling, Settings
from foveal.config.cache import BLOCK_SIZE
from foveal.config.checkpoint import Checkpoint
from foveal.config.quantization import AT_LOAD
from foveal.engine.core import EngineCore
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.runner import platform
from foveal.engine.startup import start_engine
from foveal.kernels.cpu import compression
from foveal.kernels.cpu.linear import PackedLinear
from foveal.protocol.prompt import Prompt
from foveal.service.input_processor import load_processor
from tests.engines import make_prompts
from tests.helpers import ask, image

NUM_ROUNDS = 3
NUM_STEPS = 16
DENSE_HEAD = {"ignore": ["lm_head"]}


def stated(method: str, **entries: Any) -> dict[str, Any]:
    config = {"quant_method": method, **entries}
    return {"hf_overrides": {"quantization_config": config, "tie_word_embeddings": False}}


def compressed(**weights: Any) -> dict[str, Any]:
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return stated("compressed-tensors", config_groups=groups, **DENSE_HEAD)


VARIANTS = {
    "The default": {},
    "--dtype bfloat16": {"dtype": "bfloat16"},
    **{f"--quantization {name}": {"quantization": name} for name in AT_LOAD},
    "ModelOpt FP8": stated("modelopt", quant_algo="FP8", **DENSE_HEAD),
    "ModelOpt FP8, packed head": stated("modelopt", quant_algo="FP8"),
    "ModelOpt NVFP4": stated("modelopt", quant_algo="NVFP4", **DENSE_HEAD),
    "ModelOpt NVFP4, packed head": stated("modelopt", quant_algo="NVFP4"),
    "AWQ": stated("awq"),
    "GPTQ, with act-order": stated("gptq", bits=4, desc_act=True),
    "GPTQ, packed head": stated("gptq", bits=4, desc_act=True, lm_head=True),
    "compressed-tensors FP8, in blocks": compressed(type="float", block_structure=[128, 128]),
    "compressed-tensors W8A8": compressed(num_bits=8),
    "compressed-tensors W4A16": compressed(num_bits=4, group_size=128),
    **{f"--kv-cache-dtype {t}": {"kv_cache_dtype": t} for t in ("float16", "bfloat16", "fp8")},
}


def start(folder: str, variant: dict[str, Any]) -> EngineCore:
    fixed = {"load_format": "dummy", "max_model_len": 4096, "num_speculative_tokens": 0}
    settings = Settings(model=folder, device="cpu", **fixed, **variant)
    return start_engine(settings, Checkpoint.of(settings))[0]


def time_tokens(engine: EngineCore, prompt: Prompt) -> Iterator[float]:
    """Yields the seconds that each token of an answer takes."""

    def next_token() -> None:
        while not any(output.is_last or output.tokens for output in engine.step().outputs):
            pass

    engine.add_request(EngineCoreRequest(0, prompt, Sampling(max_tokens=1 + NUM_STEPS)))
    while engine.has_work:
        yield timeit(next_token, number=1)


def count_packed_bytes() -> int:
    """Adds up the matrices of every engine in this process, as they lie in memory."""
    gc.collect()
    linears = (own for own in gc.get_objects() if type(own) is PackedLinear)
    arrays = (a for own in linears for a in vars(own).values() if isinstance(a, np.ndarray))
    return sum(array.nbytes for array in arrays)


def describe_memory(engine: EngineCore, packed_bytes: int) -> str:
    cache_bytes = sum(tensor.nbytes for cache in engine.runner.caches for tensor in cache)
    num_tokens = engine.scheduler.kv_cache.groups[0].pool.num_blocks * BLOCK_SIZE
    return f"{packed_bytes / 1e9:.2f} | {cache_bytes / num_tokens / 1e3:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.formats", description=__doc__.split("\n")[0]
    )
    parser.add_argument("folder")
    parser.add_argument("--only", default="", metavar="WORD", help="that the variants' names have")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    platform.tune_process()
    processor = load_processor(Settings(model=args.folder))
    with patch.object(compression, "is_supported", return_value=False):
        plain = start(args.folder, {})
    print("| Format | Matrices, GB | Cache, kB a token | First token's speed | Decoding's |")
    plain_bytes = count_packed_bytes()
    print(f"| bfloat16 weights in 16 bits | {describe_memory(plain, plain_bytes)} | 1 | 1 |")
    for name in (name for name in VARIANTS if args.only in name):
        engine = start(args.folder, VARIANTS[name])
        firsts = []
        decodes = []
        for _ in range(NUM_ROUNDS):
            (prompt,) = make_prompts(processor, ask(image(new_photo()), "Describe this image."))
            turns = zip(time_tokens(plain, prompt), time_tokens(engine, prompt), strict=True)
            first, *others = (theirs / ours for theirs, ours in turns)
            firsts = [*firsts, first]
            decodes = decodes + others
        speeds = " | ".join(f"{statistics.median(own):.2f}" for own in (firsts, decodes))
        memory = describe_memory(engine, count_packed_bytes() - plain_bytes)
        print(f"| {name} | {memory} | {speeds} |", flush=True)


if __name__ == "__main__":
    main()
