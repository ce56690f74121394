"""Owns one device's model, caches and graphs, and executes the scheduler's steps on them."""

import math
import time
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from foveal.config.cache import CacheConfig
from foveal.config.checkpoint import Checkpoint
from foveal.config.scheduler import SchedulerConfig
from foveal.config.settings import Settings
from foveal.engine.messages import Token
from foveal.engine.runner import memory, platform
from foveal.engine.runner.encoder_runner import EncoderRunner
from foveal.engine.runner.graphs import DecodeGraphs
from foveal.engine.runner.input_batch import build_batch, dummy_batch
from foveal.engine.runner.isolation import run_isolated
from foveal.engine.runner.sampler import sample
from foveal.engine.runner.time_slicing import TimeSlicer
from foveal.engine.scheduling.outputs import RunnerOutput, ScheduledRequest, SchedulerOutput
from foveal.errors import (
    ConfigError,
    EngineError,
    FovealError,
    brief,
    is_out_of_memory,
    out_of_memory,
)
from foveal.kernels import selection
from foveal.kernels.reference import AttentionMetadata
from foveal.models.interfaces import LanguageModel, LayerCache, ModelInputs
from foveal.models.registry import open_model
from foveal.utils.lru import LruCache


class ModelRunner:
    """Making one chooses the device and checks the kernels. `start_engine` calls the next steps."""

    cpu_slice_seconds = 0.1  # how long the encoder runs on a CPU before the decoder gets a turn

    model: LanguageModel
    caches: list[LayerCache]
    budget: memory.MemoryBudget

    def __init__(self, settings: Settings, checkpoint: Checkpoint, rank: int = 0) -> None:
        self._settings, self._loader = settings, open_model(settings, checkpoint, rank)
        self.config = config = self._loader.config
        self.device = platform.claim_device(settings, rank)
        self._precision = platform.choose_precision(
            settings, self.device, self._loader.stored_dtype, config.architecture.overflows_float16
        )
        self.kernels, self.warning = selection.select(
            settings.kernels, self.device, self._precision, config
        )
        self.encoder_cache: LruCache[Tensor] = LruCache(settings.encoder_cache_bytes)
        self.encoder_runner: EncoderRunner | None = None
        self.graphs: DecodeGraphs | None = None

    def estimate(self) -> SchedulerConfig:
        """Budgets memory from the model's sizes. Raises ConfigError if the caches cannot fit."""
        available = platform.available_memory(self._settings, self.device)
        limits, self.budget = memory.estimate(self._settings, self._loader, self.kernels, available)
        memory.size_caches(self._settings, self.budget)
        return limits

    def load(self) -> None:
        on_cpu = self.device.type == "cpu"
        slicer: TimeSlicer[list[Tensor | Exception]]
        slicer = TimeSlicer(self.cpu_slice_seconds if on_cpu else math.inf)
        before = platform.used_memory(self.device)
        self.model, encoder = self._loader.load(self.kernels, self.all_reduce, slicer.pause)
        self.budget.raise_to("weights", platform.used_memory(self.device) - before)
        if encoder:
            self.encoder_runner = EncoderRunner(encoder, self.encoder_cache, slicer, self.device)

    def profile(self, limits: SchedulerConfig) -> CacheConfig:
        """Measures the peak of the largest step, and sizes the caches from the memory left."""
        peak = platform.measure_peak(self.device, partial(self._run_largest_step, limits))
        self.budget.raise_to("decoder peak", peak)
        return memory.size_caches(self._settings, self.budget)

    def allocate(self, config: CacheConfig) -> None:
        self.caches = memory.allocate_caches(
            self.kernels, self.model.cache_specs, config.num_blocks, config.num_states
        )

    def capture_graphs(self, limits: SchedulerConfig, config: CacheConfig) -> None:
        """Decoding stays eager if the backend has no graphs, or if a replay differs from a step."""
        sizes = self.kernels.graph_sizes(limits.max_num_seqs)
        if self._settings.enforce_eager or not sizes:
            return
        lengths = config.max_model_len, self.config.vocab_size
        try:
            graphs = DecodeGraphs(self.model, self.caches, self.kernels, sizes, *lengths)
        except RuntimeError as error:
            raise ConfigError(
                f"Decode graphs could not be captured ({brief(error)}); use --enforce-eager."
            ) from error
        self.graphs = graphs if graphs.equal_eager() else None

    def describe(self, limits: SchedulerConfig, config: CacheConfig) -> str:
        """Returns the start-up lines that say where the model runs and how memory is divided."""
        where = platform.describe(self.device, self._precision)
        line = f"Running on {where}, {self.kernels.name} kernels"
        line += ", decode graphs" if self.graphs else ", eager decode"
        line += ", with random weights" * (self._settings.load_format == "dummy")
        return f"{line}\n{self.budget.describe(limits, config)}"

    @torch.inference_mode()
    def execute(self, step: SchedulerOutput) -> RunnerOutput:
        """Encodes the step's tiles, then computes each request whose tiles are all ready."""
        started = time.perf_counter()
        tile_errors = self.encoder_runner.execute(step) if self.encoder_runner else {}
        output, ready = RunnerOutput(encoder_seconds=time.perf_counter() - started), []
        for request in step.requests:
            keys = request.awaited_tiles
            if error := next((tile_errors[key] for key in keys if key in tile_errors), None):
                output.errors[request.request_id] = _failure("An image could not be encoded", error)
            elif request.stop > request.start and all(key in self.encoder_cache for key in keys):
                ready.append(request)
        results = run_isolated(self._compute, ready, self.device)
        for request, result in zip(ready, results, strict=True):
            if isinstance(result, Exception):
                output.errors[request.request_id] = _failure("The model failed", result)
            elif request.samples and result is None:
                output.errors[request.request_id] = _failure("The model's logits were not finite")
            else:
                output.computed[request.request_id] = result
        output.seconds = time.perf_counter() - started
        return output

    def forward(self, inputs: ModelInputs, metadata: AttentionMetadata) -> Tensor:
        return self.model.forward(inputs, metadata, self.caches)

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        """Returns its input unchanged. The tensor-parallel runners sum it over their ranks."""
        return partial_sum

    def _compute(self, requests: list[ScheduledRequest]) -> list[Token | None]:
        """Runs the model on one batch, and samples for the requests that reach their end."""
        batch = build_batch(requests, self.encoder_cache, self.device)
        inputs = self.model.prepare_inputs(batch)
        sequences = [request.sequence for request in requests if request.samples]
        if self.graphs and self.graphs.covers(batch):
            logits = self.graphs.replay(inputs, batch.metadata)
            logits = logits if len(sequences) == len(logits) else logits[batch.logits_indices]
        else:
            hidden_states = self.forward(inputs, batch.metadata)[batch.logits_indices]
            logits = self.model.compute_logits(hidden_states) if sequences else hidden_states
        tokens = iter(sample(logits, sequences) if sequences else ())
        return [next(tokens) if request.samples else None for request in requests]

    def _run_largest_step(self, limits: SchedulerConfig) -> None:
        """Runs as many sequences and tokens as a step can have, on caches of one block."""
        num_decodes = limits.max_num_seqs - 1
        query_lens = [1] * num_decodes + [limits.max_num_batched_tokens - num_decodes]
        batch = dummy_batch(query_lens, 1, self.device)
        caches = memory.allocate_caches(self.kernels, self.model.cache_specs, 1, 1)
        for tensor in chain.from_iterable(caches):
            tensor.zero_()  # this step reads slots that it never writes
        hidden_states = self.model.forward(self.model.prepare_inputs(batch), batch.metadata, caches)
        self.model.compute_logits(hidden_states[batch.logits_indices])


def _failure(what: str, cause: Exception | None = None) -> FovealError:
    if cause and is_out_of_memory(cause):
        return out_of_memory()
    return EngineError(f"{what} ({brief(cause)})." if cause else f"{what}.", code="request_failed")
