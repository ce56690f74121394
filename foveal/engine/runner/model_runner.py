"""Owns one device's model, caches and graphs, and executes the scheduler's steps on them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from foveal.config.cache import CacheConfig
from foveal.config.checkpoint import Checkpoint
from foveal.config.scheduler import SchedulerConfig
from foveal.config.settings import Settings
from foveal.engine.runner import memory, platform, profiling
from foveal.engine.runner.encoder_runner import EncodedTiles, EncoderRunner
from foveal.engine.runner.graphs import DecodeGraphs
from foveal.engine.runner.input_batch import PackedBatch, Sampled, pack_batch
from foveal.engine.runner.isolation import run_isolated_rows
from foveal.engine.runner.sampler import Sampler, count_logprobs, read_tokens
from foveal.engine.runner.time_slicing import TimeSlicer
from foveal.engine.scheduling.outputs import Launch, RunnerOutput, ScheduledRequest, SchedulerOutput
from foveal.engine.scheduling.sequence import Sequence
from foveal.errors import (
    ConfigError,
    EngineError,
    FovealError,
    brief,
    is_out_of_memory,
    out_of_memory,
)
from foveal.kernels import checks, selection
from foveal.kernels.reference import Kernels, Step
from foveal.kernels.transfer import Timestamp, download, upload
from foveal.models.interfaces import LanguageModel, LayerCache
from foveal.models.registry import open_model
from foveal.utils.lru import LruCache

_MODEL_FAILED = "The model failed"
_LOGITS_NOT_FINITE = "The model's logits were not finite"
_ENCODER_FAILED = "An image could not be encoded"
_EMBEDDINGS_NOT_FINITE = f"{_ENCODER_FAILED} (the vision encoder's output is not finite)"


@dataclass
class StepInFlight:
    """A step that the device has been given. `ModelRunner`'s methods fill it in, in this order."""

    step: SchedulerOutput
    times: list[Timestamp]  # its start, its encoder's end, and its own
    tiles: EncodedTiles = field(default_factory=EncodedTiles)
    launch: Launch = field(default_factory=Launch)
    sequences: list[Sequence] = field(default_factory=list)  # one for each row of the next three
    logits: Tensor | None = None
    results: Tensor | None = None  # the sampler's
    host_results: Tensor | None = None
    unsampled: list[Sequence] = field(default_factory=list)  # whose chunks end inside a prompt
    are_finite: Tensor | None = None  # the logits of those
    draft_logits: dict[Sequence, Tensor] = field(default_factory=dict)  # a row for each token left


class ModelRunner:
    """Making one chooses the device and checks the kernels. `start_engine` calls the next steps."""

    cpu_slice_seconds = 0.1  # how long the encoder runs on a CPU before the decoder gets a turn

    model: LanguageModel
    caches: list[LayerCache]
    budget: memory.MemoryBudget
    sampler: Sampler

    def __init__(self, settings: Settings, checkpoint: Checkpoint, rank: int = 0) -> None:
        self._settings, self._loader = settings, open_model(settings, checkpoint, rank)
        self.config = config = self._loader.config
        self.device = platform.claim_device(settings, rank)
        encoder = self._loader.encoder_config
        self.precision = platform.choose_precision(
            settings,
            self.device,
            self._loader.stored_dtype,
            config.architecture.overflows_float16,
            encoder is not None and encoder.overflows_float16,
            self._loader.schemes,
        )
        self.kernels, self.encoder_kernels, self.warning = selection.select(
            settings.kernels, self.device, self.precision, self._check_kernels
        )
        self.encoder_cache: LruCache[Tensor] = LruCache(settings.encoder_cache_bytes)
        self.encoder_runner: EncoderRunner | None = None
        self.graphs: DecodeGraphs | None = None
        self.eager_reason: str | None = None  # why there are no graphs

    def estimate(self) -> SchedulerConfig:
        """Budgets memory from the model's sizes. Raises ConfigError if the caches cannot fit."""
        available = platform.available_memory(self._settings, self.device)
        backends = self.kernels, self.encoder_kernels
        limits, self.budget = memory.estimate(self._settings, self._loader, *backends, available)
        memory.check_estimate(self._settings, self.budget)
        return limits

    def load(self) -> None:
        on_cpu = self.device.type == "cpu"
        slicer: TimeSlicer[list[Tensor | Exception]]
        slicer = TimeSlicer(self.cpu_slice_seconds if on_cpu else math.inf)
        before = platform.used_memory(self.device)
        self.model, encoder = self._loader.load(
            self.kernels, self.encoder_kernels, self.all_reduce, slicer.pause
        )
        self.budget.raise_weights_to(platform.used_memory(self.device) - before)
        if encoder:
            self.encoder_runner = EncoderRunner(encoder, self.encoder_cache, slicer, self.device)

    def profile(self, limits: SchedulerConfig, promised_context: int | None = None) -> CacheConfig:
        """Measures the largest step on a GPU, and sizes the caches from the memory left.

        A restart measures just as the first start did, and then keeps its `promised_context`.
        """
        if self.budget.on_gpu:
            encoder = self.encoder_runner.encoder if self.encoder_runner else None
            profiling.measure(
                self.budget, self._settings, limits, self.model, encoder, self.kernels
            )
        self.sampler = Sampler(self.kernels, limits.max_num_seqs)
        if promised_context:
            return memory.size_caches_for_restart(self._settings, self.budget, promised_context)
        return memory.size_caches(self._settings, self.budget)

    def allocate(self, config: CacheConfig) -> None:
        self.caches = memory.allocate_caches(
            self.kernels,
            self.model.cache_specs,
            config.num_blocks,
            config.num_window_blocks,
            config.num_states,
        )

    def capture_graphs(self, limits: SchedulerConfig, config: CacheConfig) -> None:
        """Decoding stays eager if the backend has no graphs, or if a replay differs from a step."""
        sizes = self.kernels.graph_sizes(limits.max_num_seqs)
        reason = "--enforce-eager" if self._settings.enforce_eager else None
        self.eager_reason = self.agree_on(reason if sizes else "these kernels have no graphs")
        if self.eager_reason:
            return
        try:
            graphs = DecodeGraphs(
                model=self.model,
                caches=self.caches,
                kernels=self.kernels,
                sizes=sizes,
                max_model_len=config.max_model_len,
                vocab_size=self.config.vocab_size,
                capture=self.capture,
            )
        except RuntimeError as error:
            raise ConfigError(
                f"Decode graphs could not be captured ({brief(error)}); use --enforce-eager."
            ) from error
        self.eager_reason = self.agree_on(graphs.find_difference())
        self.graphs = None if self.eager_reason else graphs

    def describe(self, limits: SchedulerConfig, config: CacheConfig) -> str:
        """Returns the start-up lines that say where the model runs and how memory is divided."""
        where = platform.describe(self.device, self.precision)
        line = f"Running on {where}, {self.kernels.name} kernels"
        line += ", decode graphs" if self.graphs else f", eager decode ({self.eager_reason})"
        line += ", with random weights" * (self._settings.load_format == "dummy")
        if flag := platform.suggest_faster(self._settings, self.kernels, self.precision):
            line += f"\n{flag}"
        return f"{line}\n{self.budget.describe(self._settings, limits, config)}"

    @torch.inference_mode()
    def execute(self, step: SchedulerOutput, previous: StepInFlight | None) -> StepInFlight:
        """Launches the encoder, and then the model for each request whose tiles are all ready.

        The tokens of a `previous` step that has not been waited for are taken from the device.
        """
        flight = StepInFlight(step, [Timestamp(self.device)])
        if self.encoder_runner:
            flight.tiles = self.encoder_runner.execute(step)
        flight.times.append(Timestamp(self.device) if step.tiles else flight.times[0])
        ready = [r for r in step.requests if not r.awaited_tiles or self._has_tiles(r, flight)]
        sampled = None
        if previous and previous.results is not None:
            sampled = Sampled(previous.results, previous.sequences)

        def compute(requests: list[ScheduledRequest]) -> Tensor:
            return self.forward(pack_batch(requests, self.encoder_cache, sampled, self.device))

        flight.logits, errors = run_isolated_rows(compute, ready, self.device)
        for i in sorted(errors, reverse=True):
            flight.launch.errors[ready.pop(i).request_id] = _failure(_MODEL_FAILED, errors[i])
        flight.sequences = [request.sequence for request in ready if request.samples]
        if step.num_draft_tokens and flight.logits is not None:
            _take_first_rows(flight, flight.logits.split([1 + len(r.draft) for r in ready]))
        if flight.logits is not None and len(flight.sequences) < len(ready):
            flight.unsampled = [request.sequence for request in ready if not request.samples]
            order = upload(np.argsort([not r.samples for r in ready], kind="stable"), self.device)
            flight.logits, others = flight.logits[order].tensor_split([len(flight.sequences)])
            flight.are_finite = download(others.amax(1).isfinite())
        return flight

    @torch.inference_mode()
    def resume(self, step: SchedulerOutput, previous: StepInFlight) -> StepInFlight:
        """Stands in for `execute` with draft tokens that were accepted, whose logits it has."""
        flight = StepInFlight(step, [Timestamp(self.device)] * 2)
        flight.sequences = [request.sequence for request in step.requests]
        _take_first_rows(flight, [previous.draft_logits[sequence] for sequence in flight.sequences])
        return flight

    @torch.inference_mode()
    def sample(self, flight: StepInFlight) -> StepInFlight:
        """Launches the sampler, and the copy of its results. All earlier tokens must be known."""
        logits, sequences, flight.logits = flight.logits, flight.sequences, None
        num_logprobs = count_logprobs(sequences, self.config.vocab_size)

        def sample_rows(rows: list[int]) -> Tensor:
            assert logits is not None
            span = slice(rows[0], rows[-1] + 1)
            return self.sampler.sample(logits[span], sequences[span], num_logprobs)

        rows = list(range(len(sequences)))
        flight.results, errors = run_isolated_rows(sample_rows, rows, self.device)
        for i in sorted(errors, reverse=True):
            flight.launch.errors[sequences.pop(i).request_id] = _failure(_MODEL_FAILED, errors[i])
        flight.host_results = None if flight.results is None else download(flight.results)
        flight.times.append(Timestamp(self.device))
        return flight

    def wait(self, flight: StepInFlight) -> RunnerOutput:
        """Waits for the device to finish a step. A step that only decodes waits nowhere else."""
        started, encoded, ended = flight.times
        ended.wait()
        output = RunnerOutput({}, {}, ended.seconds_since(started), encoded.seconds_since(started))
        if flight.host_results is not None:
            tokens = read_tokens(flight.host_results, flight.sequences)
            for sequence, token in zip(flight.sequences, tokens, strict=True):
                if token:
                    output.tokens[sequence.request_id] = token
                else:
                    output.errors[sequence.request_id] = _failure(_LOGITS_NOT_FINITE)
        if flight.are_finite is not None:
            for sequence, is_finite in zip(
                flight.unsampled, flight.are_finite.tolist(), strict=True
            ):
                if not is_finite:
                    output.errors[sequence.request_id] = _failure(_LOGITS_NOT_FINITE)
        if self.encoder_runner and (bad := self.encoder_runner.discard_not_finite(flight.tiles)):
            for request in flight.step.requests:
                if bad.intersection(request.awaited_tiles):
                    output.errors[request.request_id] = _failure(_EMBEDDINGS_NOT_FINITE)
        return output

    def forward(self, packed: PackedBatch) -> Tensor:
        """Runs the model, and returns the logits of each chunk's last token."""
        inputs = self.model.prepare_inputs(batch := packed.unpack())
        if self.graphs and self.graphs.covers(batch):
            return self.graphs.replay(inputs, batch.metadata)
        return self.model.compute_logits(self.model.forward(inputs, batch.metadata, self.caches))

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        """Returns its input unchanged. The tensor-parallel runners sum it over their ranks."""
        return partial_sum

    def capture(self, step: Step) -> Step:
        """Returns a graph's replay. The tensor-parallel runners keep their ranks in step for it."""
        return self.kernels.capture(step)

    def agree_on(self, objection: str | None) -> str | None:
        """Returns its input unchanged. The tensor-parallel runners return any rank's objection."""
        return objection

    def _check_kernels(self, kernels: Kernels, encoder_kernels: Kernels) -> None:
        checks.check_decoder(kernels, self.config, self.precision.schemes)
        if encoder := self._loader.encoder_config:
            checks.check_encoder(encoder_kernels, encoder.head_dim)

    def _has_tiles(self, request: ScheduledRequest, flight: StepInFlight) -> bool:
        """Says whether a request can be computed, and records why if it cannot."""
        keys, errors = request.awaited_tiles, flight.tiles.errors
        if error := next((errors[key] for key in keys if key in errors), None):
            flight.launch.errors[request.request_id] = _failure(_ENCODER_FAILED, error)
        elif request.stop > request.start and all(key in self.encoder_cache for key in keys):
            return True
        else:
            flight.launch.deferred.add(request.request_id)
        return False


def _take_first_rows(flight: StepInFlight, logits: Iterable[Tensor]) -> None:
    """Sets each sequence's first row to be sampled, and keeps the rest for later."""
    by_sequence = dict(zip(flight.sequences, logits, strict=True))
    flight.logits = torch.cat([rows[:1] for rows in by_sequence.values()])
    flight.draft_logits = {sequence: rows[1:] for sequence, rows in by_sequence.items()}


def _failure(what: str, cause: Exception | None = None) -> FovealError:
    if cause and is_out_of_memory(cause):
        return out_of_memory()
    return EngineError(f"{what} ({brief(cause)})." if cause else f"{what}.", code="request_failed")
