"""The timing stage's measurements, each with its target."""

import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks import qwen
from benchmarks.gpu.workbench import Workbench, generate
from foveal import Sampling
from foveal.config.cache import BLOCK_SIZE
from foveal.engine.messages import EngineCoreRequest
from foveal.kernels.reference import AttentionMetadata
from foveal.protocol.prompt import Prompt

Figures = dict[str, Any]


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """Returns the mean of some calls, made one after another."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - started) / repeats


class Timing:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._checkpoint = bench.checkpoint("Qwen2.5-VL-7B", is_whole=True)
        self._num_requests, self._num_tokens, self._repeats = bench.size((64, 128, 30), (2, 3, 1))

    def start(self) -> Figures:
        self._engine = self._bench.engine(
            self._checkpoint, kv_cache_tokens=self._bench.size(2**17, 1024)
        )
        return {"summary": self._bench.summary}

    @cached_property
    def _copy_bandwidth(self) -> float:
        """The bytes that a plain copy reads and writes in a second."""
        source = torch.zeros(
            self._bench.size(2**30, 2**20), dtype=torch.uint8, device=self._bench.device
        )
        copy = partial(source.clone().copy_, source)
        copy()
        return 2 * source.nbytes / seconds(copy, self._repeats)

    def decode_attention(self) -> Figures:
        kernels = self._engine.runner.kernels
        config = self._engine.runner.model.config
        count = self._num_requests
        context = self._bench.size(4096, 32)
        cache = kernels.allocate_kv_cache(config.attention_spec, count * context // BLOCK_SIZE)
        tables = torch.randperm(count * context // BLOCK_SIZE).view(count, -1).tolist()
        metadata = AttentionMetadata.causal([(context - 1, 1)] * count, tables, kernels.device)
        queries = cache.keys.new_empty(count, config.num_heads, config.head_dim).normal_()
        num_bytes = sum(half.normal_().nbytes for half in cache)
        attend = kernels.capture(partial(kernels.paged_attention, queries, cache, metadata, 0.1))
        attend()
        fraction = num_bytes / seconds(attend, self._repeats) / self._copy_bandwidth
        limit = round(self._copy_bandwidth / 1e9)
        return {"copy_gb_per_s": limit, "of_a_copy": round(fraction, 3), "target": 0.8}

    def lone_step(self) -> Figures:
        """A step reads every matrix but the embeddings, in two bytes a weight."""
        engine = self._engine
        config = self._engine.runner.model.config
        per_layer = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
        per_layer += 3 * config.intermediate_size
        num_rows = len(config.layer_types) * per_layer + config.vocab_size
        engine.add_request(EngineCoreRequest(0, Prompt((3, 4, 5)), Sampling()))
        seconds(engine.step, 3)
        step = seconds(engine.step, self._repeats)
        engine.abort_request(0)
        engine.step()
        fraction = 2 * config.hidden_size * num_rows / self._copy_bandwidth / step
        return {
            "ms": round(1e3 * step, 2),
            "of_the_weight_limit": round(fraction, 3),
            "target": 0.8,
        }

    def image_requests(self) -> Figures:
        """A second run is profiled, and its kernels' time is divided by the first one's length."""
        run = partial(generate, self._engine, max_tokens=self._num_tokens, repetition_penalty=1.05)
        run(self._new_prompts()[:2])
        self._seconds = seconds(partial(run, self._new_prompts()))
        figures = {"requests": self._num_requests, "run_seconds": round(self._seconds, 2)}
        if not torch.cuda.is_available():
            return figures
        prompts = self._new_prompts()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            run(prompts)
        totals = {
            row.key[:60]: row.self_device_time_total / 1e6
            for row in sorted(trace.key_averages(), key=lambda row: row.self_device_time_total)
            if row.device_type == DeviceType.CUDA
        }
        busy = sum(row.device_time for row in trace.events() if row.device_type == DeviceType.CUDA)
        longest = {name: round(total, 3) for name, total in list(totals.items())[:-13:-1]}
        return figures | {
            "busy": round(busy / 1e6 / self._seconds, 3),
            "target": 0.9,
            "kernels": longest,
        }

    def in_transformers(self) -> Figures:
        del self._engine
        model = self._bench.transformers_model(self._checkpoint)
        prompts = self._new_prompts()

        def run(some: list[Prompt], length: int) -> None:
            inputs = self._bench.transformers_inputs([list(p.token_ids) for p in some], some)
            lengths = {"min_new_tokens": length, "max_new_tokens": length}
            model.generate(**inputs, **lengths, repetition_penalty=1.05, pad_token_id=0)

        run(prompts[:2], 2)
        theirs = seconds(partial(run, prompts, self._num_tokens))
        return {"run_seconds": round(theirs, 2), "times_foveals": round(theirs / self._seconds, 2)}

    def _new_prompts(self) -> list[Prompt]:
        """Each has an image of about 900 x 700 pixels that no cache has seen."""
        grid = self._bench.size((25, 32), (2, 2))
        return [qwen.make_prompt(self._bench.rng, 12, grid) for _ in range(self._num_requests)]
