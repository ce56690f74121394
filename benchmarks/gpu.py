"""Check and time the CUDA path on random weights of a 7B shape, with no download or web library.

    python -m benchmarks.gpu
    TRITON_INTERPRET=1 python -m benchmarks.gpu --toy    # proves the script; its times mean nothing

It needs about 50 GB of GPU memory. The exit status is 1 if a result is wrong, not if it is slow.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from foveal import Sampling, Settings
from foveal.config.cache import BLOCK_SIZE
from foveal.config.checkpoint import Checkpoint
from foveal.config.model import ARCHITECTURES, GatedDeltaNetConfig, ModelConfig
from foveal.engine.core import EngineCore
from foveal.engine.messages import EngineCoreRequest, Token
from foveal.engine.startup import start_engine
from foveal.kernels import selection
from foveal.kernels.reference import Kernels
from foveal.protocol.prompt import PreparedImage, Prompt, Tile

IMAGE_TOKEN = 1


class Sizes(NamedTuple):
    text: tuple[int, ...]  # layers, width, MLP, heads, KV heads, vocabulary
    tower: tuple[int, ...]  # layers, width, MLP, heads, pixels on a side, and on a patch's
    num_requests: int
    num_tiles: int
    num_answer_tokens: int
    context: int  # for the attention kernel
    repeats: int


REAL = Sizes((28, 3584, 18944, 28, 4, 152064), (27, 1152, 4304, 16, 364, 14), 64, 5, 128, 4096, 30)
TOY = Sizes((1, 32, 64, 2, 1, 64), (1, 16, 32, 1, 16, 4), 2, 2, 3, 32, 1)


def make_config(sizes: Sizes) -> Any:
    shared = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    text = dict(zip((*shared, "num_key_value_heads", "vocab_size"), sizes.text, strict=True))
    return transformers.Idefics3Config(
        text_config=text | {"model_type": "llama", "max_position_embeddings": 8192},
        vision_config=dict(zip((*shared, "image_size", "patch_size"), sizes.tower, strict=True)),
        image_token_id=IMAGE_TOKEN,
        pad_token_id=0,
    )


def new_prompt(sizes: Sizes, rng: np.random.Generator) -> Prompt:
    side, patch = sizes.tower[4:]
    per_tile, middle = (side // patch // 2) ** 2, np.full((1, 1, 1), 127.5, np.float32)
    tiles = tuple(
        Tile.of({"pixels": pixels, "mean": middle, "std": middle}, per_tile)
        for pixels in rng.integers(0, 256, (sizes.num_tiles, 3, side, side), np.uint8)
    )
    slots = np.arange(per_tile * len(tiles))
    ids = [IMAGE_TOKEN] * len(slots) + rng.integers(2, sizes.text[5], 12).tolist()
    return Prompt(tuple(ids), (PreparedImage("", tiles),), (slots,))


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The mean of some calls, made one after another."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - started) / repeats


def generate(engine: EngineCore, prompts: list[Prompt], length: int) -> list[Token]:
    for number, prompt in enumerate(prompts):
        engine.add_request(
            EngineCoreRequest(number, prompt, Sampling(max_tokens=length, logprobs=True))
        )
    outputs = []
    while engine.has_work:
        outputs += engine.step().outputs
    if errors := [output.error for output in outputs if output.error]:
        raise RuntimeError(errors[0])
    return [output.token for output in outputs if output.token]


def check_kernels(kernels: Kernels, model_config: ModelConfig) -> None:
    """At this shape, and with what Gemma 3 and Qwen3.5 add. Raises if one is wrong."""
    heads = (model_config.num_kv_heads, model_config.num_heads, *[model_config.head_dim] * 2)
    for changes in [
        {
            "sliding_window": 18,
            "activation": "gelu_tanh",
            "architecture": ARCHITECTURES["gemma3_text"],
        },
        {
            "linear_attention": GatedDeltaNetConfig(*heads, 4),
            "architecture": ARCHITECTURES["qwen3_5_text"],
        },
    ]:
        selection.check(kernels, replace(model_config, **changes))


def copy_bandwidth(device: torch.device, sizes: Sizes) -> float:
    """Bytes read and written in a second."""
    source = torch.zeros(sizes.context * 2**18, dtype=torch.uint8, device=device)
    copy = partial(source.clone().copy_, source)
    copy()
    return 2 * source.nbytes / seconds(copy, sizes.repeats)


def attention_bandwidth(kernels: Kernels, model_config: ModelConfig, sizes: Sizes) -> float:
    count, per_table = sizes.num_requests, sizes.context // BLOCK_SIZE
    cache = kernels.allocate_kv_cache(model_config.attention_spec, count * per_table)
    tables = torch.randperm(count * per_table).view(count, -1).tolist()
    metadata = selection.make_metadata([(sizes.context - 1, 1)] * count, tables, kernels.device)
    queries = cache.keys.new_empty(count, model_config.num_heads, model_config.head_dim).normal_()
    num_bytes = sum(half.normal_().nbytes for half in cache)
    attend = kernels.capture(
        partial(kernels.paged_attention, queries, cache, metadata, model_config.head_dim**-0.5)
    )
    attend()
    return num_bytes / seconds(attend, sizes.repeats)


def count_step_weights(model_config: ModelConfig) -> int:
    """A step reads every matrix but the embeddings."""
    attention = 2 * (model_config.num_heads + model_config.num_kv_heads) * model_config.head_dim
    per_layer = attention + 3 * model_config.intermediate_size
    return model_config.hidden_size * (
        len(model_config.layer_types) * per_layer + model_config.vocab_size
    )


def step_seconds(engine: EngineCore, sizes: Sizes) -> float:
    engine.add_request(
        EngineCoreRequest(0, Prompt((2, 3, 4)), Sampling(max_tokens=sizes.repeats + 1))
    )
    engine.step()
    return statistics.median(seconds(engine.step) for _ in range(sizes.repeats))


def transformers_seconds(
    config: Any, kernels: Kernels, sizes: Sizes, prompts: list[Prompt]
) -> float:
    with kernels.device:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=kernels.dtype)
    ids = torch.tensor([prompt.token_ids for prompt in prompts], device=kernels.device)
    pixels = np.array([[t.tile.inputs["pixels"] for t in prompt.tiles] for prompt in prompts])

    def run(count: int, length: int) -> None:
        values = torch.from_numpy(pixels[:count]).to(kernels.device).to(kernels.dtype) / 127.5 - 1
        inputs = {"input_ids": ids[:count], "pixel_values": values}
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        model.eval().generate(**inputs, attention_mask=torch.ones_like(ids[:count]), **lengths)

    run(2, 2)
    return seconds(partial(run, len(prompts), sizes.num_answer_tokens))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--toy", action="store_true")
    is_toy = parser.parse_args().toy
    sizes, rng = TOY if is_toy else REAL, np.random.default_rng(0)
    if not is_toy and not torch.cuda.is_available():
        sys.exit("There is no GPU. To prove the script, set TRITON_INTERPRET=1 and give --toy.")
    transformers.logging.set_verbosity_error()
    config, prompts = (
        make_config(sizes),
        [new_prompt(sizes, rng) for _ in range(sizes.num_requests)],
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        settings = Settings(
            load_format="dummy",
            kernels="triton",
            # The interpreter's product of bfloat16 is wrong.
            dtype="bfloat16" if torch.cuda.is_available() else "float16",
            max_num_seqs=sizes.num_requests,
            kv_cache_tokens=sizes.num_requests * sizes.context // 2 + 256,
        )
        engine, ready = start_engine(settings, Checkpoint.find(folder))
    kernels, model_config = engine.runner.kernels, engine.runner.config
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n{ready.summary}")
    check_kernels(kernels, model_config)
    print("Every kernel equals the reference.")

    with torch.inference_mode():
        graphs, answers, steps = engine.runner.graphs, [], []
        for engine.runner.graphs in (None, graphs):
            answers.append(generate(engine, [Prompt((5, 6, 7))], sizes.num_answer_tokens))
            steps.append(step_seconds(engine, sizes))
        is_same = graphs is not None and answers[0] == answers[1]
        print(f"Graphs equal eager: {is_same}, and are {steps[0] / steps[1]:.2f}x as fast.")

        limit = copy_bandwidth(kernels.device, sizes)
        ratio = attention_bandwidth(kernels, model_config, sizes) / limit
        print(f"Decode attention: {ratio:.0%} of a copy's {limit / 1e9:.0f} GB/s (target 70%).")
        ratio = 2 * count_step_weights(model_config) / limit / steps[1]
        print(
            f"A lone step: {1e3 * steps[1]:.1f} ms, {ratio:.0%} of the weight limit (target 70%)."
        )

        generate(engine, [new_prompt(sizes, rng) for _ in range(2)], 2)
        ours = seconds(partial(generate, engine, prompts, sizes.num_answer_tokens))
    del engine, graphs
    gc.collect()
    theirs = transformers_seconds(config, kernels, sizes, prompts)
    print(
        f"{len(prompts)} image requests: {ours:.1f} s against transformers' {theirs:.1f} s, "
        f"{theirs / ours:.2f}x (target 3x)."
    )
    return int(not is_same)


if __name__ == "__main__":
    sys.exit(main())
