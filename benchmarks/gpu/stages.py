"""The stages. Each yields its cases by name, and a case raises or returns its figures."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks import qwen
from benchmarks.gpu import interpreter
from benchmarks.gpu.formats import PACKED, FormatTiming, check_products, time_products
from benchmarks.gpu.restart import answer_around_a_restart
from benchmarks.gpu.timing import Timing
from benchmarks.gpu.workbench import Workbench, compare, generate, until_they_part
from foveal.config.model import ModelConfig, MoeConfig
from foveal.config.pretrained import load_hf_config
from foveal.config.quantization import AT_LOAD, NVFP4, Scheme
from foveal.engine.messages import Token
from foveal.kernels import checks, selection
from foveal.kernels.precision import Precision
from foveal.kernels.triton import disk_cache
from foveal.processors.registry import open_family

Cases = Iterator[tuple[str, Callable[[], dict[str, Any] | None]]]

_RECURRENT = "Qwen3.5-9B"  # with heads of 256
_EXPERTS = "Qwen3-VL-30B-A3B"  # with DeepStack
# The first has windows in its tower. At toy size, only the later stages start it and the last.
_MODELS = ("Qwen2.5-VL-7B", _RECURRENT, _EXPERTS, "Qwen3-VL-8B")
_SCHEMES = (
    NVFP4,
    Scheme("fp8", 128),
    Scheme("int4", 128, "float16", has_columns=True),
    *AT_LOAD.values(),
)
_LOGPROBS = {"logprobs": True, "top_logprobs": 5}


def prepare(is_toy: bool) -> Workbench:
    transformers.logging.set_verbosity_error()
    disk_cache.use_own_folder()  # as an engine does, so that later stages compile nothing again
    if is_toy:
        interpreter.speed_up()
    return Workbench(is_toy)


def kernels(bench: Workbench) -> Cases:
    """Every kernel against the reference: long contexts, split keys, windows and padded rows."""
    import triton

    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "the interpreter"
    versions = {module.__name__: module.__version__ for module in (torch, transformers, triton)}
    yield "versions", lambda: versions | {"device": name}
    for dtype in dict.fromkeys([bench.dtype, "float16"]):
        backend = selection.build("triton", bench.device, Precision(getattr(torch, dtype)))
        for model in bench.size(_MODELS, [_RECURRENT, _EXPERTS]):
            config = ModelConfig.from_hf_config(load_hf_config(bench.checkpoint(model)))
            windowed = replace(config, sliding_window=18, activation="gelu_tanh")
            check = partial(
                checks.check_decoder, backend, config if config.linear_attention else windowed
            )
            yield f"{model}'s decoder in {dtype}", check
        for head_dim in bench.size((64, 72, 80), (16,)):
            check = partial(checks.check_encoder, backend, head_dim)
            yield f"an encoder's heads of {head_dim} in {dtype}", check
        for scheme in bench.size(_SCHEMES, _SCHEMES[:1]):
            check = partial(checks.check_scheme, backend, scheme, MoeConfig(8, 2, 16))
            yield f"{scheme.title} weights in groups of {scheme.group_size} in {dtype}", check
        for max_rank in bench.size((16, 64), ()):
            check = partial(checks.check_lora, backend, 4, max_rank)
            yield f"adapters of rank {max_rank} in {dtype}", check
        precision = Precision(backend.dtype, kv_cache_dtype=torch.float8_e4m3fn)
        narrow = selection.build("triton", bench.device, precision)
        yield f"an fp8 KV cache in {dtype}", partial(checks.check_decoder, narrow, config)
    for name in bench.size(PACKED, ()):  # which also compiles them for the last stage
        yield f"{name} products at real widths", partial(check_products, bench, name)


def eager(bench: Workbench) -> Cases:
    """Images and a long text through the whole model, against the reference kernels."""

    def run(model: str) -> dict[str, Any]:
        checkpoint = bench.checkpoint(model)
        prompts = bench.mixed_prompts(checkpoint)
        answers = []
        for name in ("triton", "reference"):
            engine = bench.engine(checkpoint, kernels=name, enforce_eager=True)
            answers.append(generate(engine, prompts, max_tokens=2, **_LOGPROBS))
        return compare(until_they_part(*answers), engine.runner.spec.vocab_size)

    for model in bench.size(_MODELS, [_RECURRENT]):
        yield model, partial(run, model)


def graphs(bench: Workbench) -> Cases:
    """Padded graphs, launched a step ahead, against eager steps that are each waited for."""

    def run(model: str) -> dict[str, Any]:
        checkpoint = bench.checkpoint(model)
        engine = bench.engine(checkpoint)
        captured = engine.runner.graphs
        if not captured:
            raise RuntimeError(f"there are no graphs: {engine.runner.eager_reason}")
        prompts = bench.mixed_prompts(checkpoint)
        short = [qwen.make_prompt(bench.rng, 1 + 7 * i) for i in range(bench.size(17, 1))]
        options = {"max_tokens": bench.size(40, 3), "repetition_penalty": 1.05} | _LOGPROBS
        batches = bench.size([prompts[2:], prompts, prompts + short], [prompts])
        answers = []
        for engine.runner.graphs, engine.async_scheduling in [(None, False), (captured, True)]:
            salt = bytes([len(answers)])  # so that the second pass computes everything too
            salted = ([replace(prompt, salt=salt) for prompt in batch] for batch in batches)
            answers.append([own for batch in salted for own in generate(engine, batch, **options)])
        options |= {"temperature": 1, "top_p": 0.9, "presence_penalty": 1, "logit_bias": {5: 1}}
        if torch.cuda.is_available():  # any wait but the one for the results now raises
            torch.cuda.set_sync_debug_mode("error")
        try:
            generate(engine, short, **options)
        finally:
            if torch.cuda.is_available():
                torch.cuda.set_sync_debug_mode("default")
        return compare(until_they_part(*answers), engine.runner.spec.vocab_size)

    for model in bench.size(_MODELS, [_EXPERTS]):
        yield model, partial(run, model)


def requests(bench: Workbench) -> Cases:
    """Whole answers, batched and in chunks, against transformers' logits for the same tokens."""

    @torch.inference_mode()
    def run(model: str) -> dict[str, Any]:
        checkpoint = bench.checkpoint(model)
        prompts = bench.mixed_prompts(checkpoint)
        engine = bench.engine(checkpoint, max_num_batched_tokens=bench.size(1000, 16))
        answers = generate(engine, prompts, max_tokens=bench.size(40, 3), **_LOGPROBS)
        theirs = bench.transformers_model(checkpoint)
        pairs = []
        for prompt, answer in zip(prompts, answers, strict=True):
            ids = [*prompt.token_ids, *(token.id for token in answer[:-1])]
            inputs = bench.transformers_inputs([ids], [prompt])
            theirs.model.rope_deltas = None  # which it would keep from the last prompt
            logprobs = (
                theirs(**inputs, logits_to_keep=len(answer)).logits[0].float().log_softmax(-1)
            )
            pairs += [
                (t, row[_top_ids(t)].tolist()) for t, row in zip(answer, logprobs, strict=True)
            ]
        return compare(pairs, engine.runner.spec.vocab_size)

    for model in bench.size(_MODELS, [_RECURRENT]):
        yield model, partial(run, model)


def generic(bench: Workbench) -> Cases:
    """GLM-4.6V on the generic backend, whose start compares its logits with transformers'."""

    def run() -> dict[str, Any]:
        checkpoint = bench.generic_checkpoint()
        sample = open_family(checkpoint, "transformers").make_sample(None)
        prompts = [sample.prompt, qwen.make_prompt(bench.rng, bench.size(3000, 18))]
        answers = []
        for name in ("triton", "reference"):
            engine = bench.engine(checkpoint, kernels=name, load_format="auto")
            answers.append(generate(engine, prompts, max_tokens=bench.size(20, 2), **_LOGPROBS))
        return compare(until_they_part(*answers), engine.runner.spec.vocab_size)

    yield "glm46v", run


def restart(bench: Workbench) -> Cases:
    """An engine's process, with its start-up check and the whole card, is killed and returns."""
    yield "Qwen3-VL-8B", lambda: asyncio.run(answer_around_a_restart(bench))


def timing(bench: Workbench) -> Cases:
    """The whole of Qwen2.5-VL-7B against the GPU's limits, and against transformers."""
    timed = Timing(bench)
    yield "start-up", timed.start
    yield "decode attention", timed.decode_attention
    yield "a lone step", timed.lone_step
    yield "image requests", timed.image_requests
    yield "image requests in transformers", timed.in_transformers


def formats(bench: Workbench) -> Cases:
    """The whole of Qwen3-VL-8B in 16 bits and in FP8, and each packed format's products."""
    for name in bench.size(PACKED, ["fp8"]):
        yield f"{name} products", partial(time_products, bench, name)
    timed = FormatTiming(bench)
    yield "start-up", timed.start
    yield "the tower", timed.tower
    yield "prefill", timed.prefill
    yield "mixed lengths", timed.mixed_lengths
    yield "decoding", timed.decoding
    yield "start-up in FP8", partial(timed.start, quantization="fp8")
    yield "prefill in FP8", timed.prefill
    yield "decoding in FP8", timed.decoding_in_fp8


def _top_ids(token: Token) -> list[int]:
    return [token_id for token_id, _ in token.top_logprobs]
