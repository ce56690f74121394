"""Times Qwen3-VL-8B's parts, and its products in each packed format against 16 bits."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import qwen
from benchmarks.gpu.timing import Figures, seconds
from benchmarks.gpu.workbench import Workbench, generate
from foveal import Sampling
from foveal.config.cache import count_blocks
from foveal.config.quantization import AT_LOAD, NVFP4, Scheme
from foveal.engine.messages import EngineCoreRequest
from foveal.kernels import selection
from foveal.kernels.precision import Precision
from foveal.kernels.quantization import quantize
from foveal.kernels.reference import AttentionMetadata, Kernels, Linear
from foveal.kernels.weights import Dense, dequantize

PACKED = {
    "fp8": AT_LOAD["fp8"],
    "fp8 in blocks": Scheme("fp8", 128),
    "int8": AT_LOAD["int8"],
    "AWQ": Scheme("int4", 128, "float16"),
    "NVFP4": NVFP4,
}
_LAYER = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))  # its outputs and inputs
_NUM_ROWS = (1, 32, 128, 2048)
_BATCHES = (1, 32, 128)
_PATCH = 16


class _Product(NamedTuple):
    packed: Linear
    dense: Linear
    num_inputs: int


def _build_layer(bench: Workbench, kernels: Kernels, name: str) -> Iterator[_Product]:
    for num_outputs, num_inputs in bench.size(_LAYER, [(32, 64)]):
        values = torch.randn(num_outputs, num_inputs, device=bench.device) / num_inputs**0.5
        weight = quantize(values, PACKED[name])
        dense = Dense(dequantize(weight))
        yield _Product(kernels.linear(weight), kernels.linear(dense), num_inputs)


def _build_kernels(bench: Workbench) -> Kernels:
    return selection.build("triton", bench.device, Precision(getattr(torch, bench.dtype)))


def _noise(kernels: Kernels, *shape: int) -> Tensor:
    return torch.randn(shape, device=kernels.device, dtype=kernels.dtype)


def check_products(bench: Workbench, name: str) -> None:
    kernels = _build_kernels(bench)
    for packed, dense, num_inputs in _build_layer(bench, kernels, name):
        for num_rows in (*_NUM_ROWS, 50):
            x = _noise(kernels, num_rows, num_inputs)
            torch.testing.assert_close(packed(x), dense(x), atol=0.05, rtol=0.05)


def time_products(bench: Workbench, name: str) -> Figures:
    """Replays a whole layer's products, which are too large for the GPU's cache to hold."""
    kernels = _build_kernels(bench)
    layer = list(_build_layer(bench, kernels, name))
    run_packed = partial(_apply, [product.packed for product in layer])
    run_dense = partial(_apply, [product.dense for product in layer])
    figures = {}
    for num_rows in bench.size(_NUM_ROWS, [1]):
        inputs = [_noise(kernels, num_rows, product.num_inputs) for product in layer]
        packed = _time_replays(bench, kernels, partial(run_packed, inputs))
        dense = _time_replays(bench, kernels, partial(run_dense, inputs))
        figures[f"{num_rows} rows"] = {"us": round(1e6 * packed), "speed": round(dense / packed, 2)}
    return figures


def _apply(products: list[Linear], inputs: list[Tensor]) -> Tensor:
    outputs = [product(x) for product, x in zip(products, inputs, strict=True)]
    return outputs[-1]


def _time_replays(bench: Workbench, kernels: Kernels, step: Callable[[], Tensor]) -> float:
    replay = kernels.capture(step)
    replay()
    return seconds(replay, bench.size(30, 1))


class FormatTiming:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._checkpoint = bench.checkpoint("Qwen3-VL-8B", is_whole=True)
        self._ids = count()
        self._dense_steps: dict[int, float] = {}

    def start(self, quantization: str | None = None) -> Figures:
        if hasattr(self, "_engine"):
            del self._engine  # to free its memory
        sizes = self._bench.size({"kv_cache_tokens": 2**17, "max_num_seqs": 128}, {})
        self._engine = self._bench.engine(self._checkpoint, quantization=quantization, **sizes)
        return {"summary": self._bench.summary}

    @torch.inference_mode()
    def tower(self) -> Figures:
        encoder = self._engine.runner.encoder_runner.encoder
        figures = {}
        for grid in self._bench.size([(30, 40), (94, 126)], [(1, 2)]):  # 1.2 and 12 megapixels
            (placed,) = qwen.make_prompt(self._bench.rng, 1, grid, _PATCH).tiles
            encode = partial(encoder.encode, [placed.tile])
            encode()
            figures[f"ms for {grid[0] * grid[1]} tokens"] = round(1e3 * seconds(encode, 2), 1)
        return figures

    def prefill(self) -> Figures:
        def run(length: int) -> None:
            generate(self._engine, [qwen.make_prompt(self._bench.rng, length)], max_tokens=1)

        figures = {}
        for length in self._bench.size((200, 2048, 8192), [5]):
            run(length)
            figures[f"ms for {length} tokens"] = round(1e3 * seconds(partial(run, length), 2), 1)
        return figures

    def mixed_lengths(self) -> Figures:
        """One long context among short ones should cost what its keys do when spread evenly."""
        size, short, long = self._bench.size((128, 1024, 100_000), (3, 16, 80))
        lengths = [long] + [short] * (size - 1)
        mixed = self._time_attention(lengths)
        even = self._time_attention([sum(lengths) // size] * size)
        return {"us": round(1e6 * mixed), "over_even_lengths": round(mixed / even, 2)}

    def decoding(self) -> Figures:
        self._dense_steps = self._time_steps()
        return {f"ms for {size}": round(1e3 * step, 2) for size, step in self._dense_steps.items()}

    def decoding_in_fp8(self) -> Figures:
        steps = self._time_steps()
        speeds = {f"speed for {n}": round(self._dense_steps[n] / steps[n], 2) for n in steps}
        return speeds | {"target": 1.5}

    def _time_steps(self) -> dict[int, float]:
        """Returns the seconds of a decode step for each size of batch, over short contexts."""
        engine = self._engine
        steps = {}
        for size in self._bench.size(_BATCHES, [2]):
            request_ids = [next(self._ids) for _ in range(size)]
            for request_id in request_ids:
                prompt = qwen.make_prompt(self._bench.rng, 16)
                engine.add_request(EngineCoreRequest(request_id, prompt, Sampling(temperature=0)))
            seconds(engine.step, self._bench.size(10, 2))
            steps[size] = seconds(engine.step, self._bench.size(30, 1))
            for request_id in request_ids:
                engine.abort_request(request_id)
            while engine.has_work:
                engine.step()
        return steps

    def _time_attention(self, lengths: list[int]) -> float:
        kernels = self._engine.runner.kernels
        config = self._engine.runner.model.config
        width = count_blocks(max(lengths))
        tables = []
        first_block = 0
        for length in lengths:
            tables.append(list(range(first_block, first_block + width)))  # its first ones are read
            first_block += count_blocks(length)
        cache = kernels.allocate_kv_cache(config.attention_spec, first_block)
        for half in cache:
            half.normal_()
        chunks = [(length - 1, 1) for length in lengths]
        metadata = AttentionMetadata.causal(chunks, tables, kernels.device)
        queries = _noise(kernels, len(lengths), config.num_heads, config.head_dim)
        attend = partial(kernels.paged_attention, queries, cache, metadata, 0.1)
        return _time_replays(self._bench, kernels, attend)
