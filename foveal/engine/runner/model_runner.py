"""Owns one device's model, caches and graphs."""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor

from foveal.config.cache import CacheConfig
from foveal.config.checkpoint import Checkpoint
from foveal.config.scheduler import SchedulerConfig
from foveal.config.settings import Settings
from foveal.config.sharing import Footprint, Sharing
from foveal.engine.runner import memory, platform, profiling
from foveal.engine.runner.columns import PackedBatch
from foveal.engine.runner.draft_limits import describe_drafts
from foveal.engine.runner.encoder_runner import EncoderRunner
from foveal.engine.runner.graphs import DecodeGraphs, WithHead, run_forward
from foveal.engine.runner.proposer import Proposer
from foveal.engine.runner.sharing import MemoryShare
from foveal.engine.runner.time_slicing import TimeSlicer
from foveal.engine.sampling.sampler import Sampler
from foveal.errors import ConfigError, brief
from foveal.kernels import checks, selection
from foveal.kernels.reference import Kernels, Step
from foveal.models.interfaces import HasDrafter, LanguageModel, LayerCache
from foveal.models.registry import open_model
from foveal.protocol.lora import PlacedLora
from foveal.utils.lru import LruCache


class ModelRunner:
    """Loads a model on one device, and runs its forward pass.

    Making one chooses the device and checks the kernels. `start_engine` calls the next stages.
    """

    cpu_slice_seconds = 0.1  # how long the encoder runs on a CPU before the decoder gets a turn

    model: LanguageModel
    caches: list[LayerCache]
    budget: memory.MemoryBudget
    sampler: Sampler

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        rank: int = 0,
        sharing: Sharing | None = None,
    ) -> None:
        self._loader = open_model(settings, checkpoint, rank)
        self.spec = self._loader.spec
        if self.spec.eager_reason:
            settings = replace(settings, enforce_eager=True)
        self._settings = settings
        self.device = platform.claim_device(settings, rank)
        self._share: MemoryShare | None = None
        if sharing:
            free = platform.available_memory(settings, self.device)
            self._share = MemoryShare(settings, sharing, self.device, rank, free)
        encoder = self._loader.encoder_config
        self.precision = platform.choose_precision(
            settings,
            self.device,
            stored=self.spec.stored_dtype,
            overflows_float16=self.spec.overflows_float16,
            encoder_overflows_float16=encoder is not None and encoder.overflows_float16,
            schemes=self.spec.schemes,
            is_pooling=self.spec.is_pooling,
        )
        self.kernels, self.encoder_kernels, self.warning = selection.select(
            settings.kernels, self.device, self.precision, self._check_kernels
        )
        self.encoder_cache: LruCache[Tensor] = LruCache(settings.encoder_cache_bytes)
        self.encoder_runner: EncoderRunner | None = None
        self.proposer: Proposer | None = None
        self.graphs: DecodeGraphs | None = None
        self.eager_reason: str | None = None  # why there are no graphs
        # A GPU's graphs would each hold their own logits, and a drafter needs the hidden states.
        # A CPU caps logits whose number is no multiple of 16 in torch, which is not captured.
        can_capture_head = self.device.type == "cpu" and self.spec.vocab_size % 16 == 0
        self._captures_head = can_capture_head and not self.spec.drafter_title
        self._lora_keys: dict[int, bytes] = {}  # of the adapter that each slot holds

    def estimate(self) -> SchedulerConfig:
        """Budgets memory from the model's sizes. Raises ConfigError if the caches cannot fit."""
        if self._share:
            available = self._share.fair_bytes
        else:
            available = platform.available_memory(self._settings, self.device)
        limits, self.budget = memory.estimate(
            self._settings, self._loader, self.kernels, self.encoder_kernels, available
        )
        if self._share:  # a model is refused only if it would not fit alone
            self.budget.available = self._share.most_bytes
        memory.check_estimate(self._settings, self.budget)
        if self._share:
            self.budget.available = self._share.choose_available(self.budget)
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
            self.encoder_runner = EncoderRunner(
                encoder, self.encoder_cache, slicer, self.device, self.require_lora
            )
        if self.spec.drafter_title:
            assert isinstance(self._loader, HasDrafter)
            self.proposer = Proposer(self._loader.get_drafter(), self.device)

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

    def find_footprint(self, config: CacheConfig) -> Footprint | None:
        return self._share.find_footprint(self.budget, config) if self._share else None

    def allocate(self, config: CacheConfig) -> None:
        counts = {kind: pool.num_blocks for kind, pool in config.pools.items()}
        self.caches = memory.allocate_caches(self.kernels, self.model.cache_specs, counts)

    def capture_graphs(self, limits: SchedulerConfig, config: CacheConfig) -> None:
        """Captures decode steps, unless the backend cannot or a replay differs from a step."""
        sizes = self.kernels.graph_sizes(limits.max_num_rows)
        reason = None
        if self.spec.eager_reason:
            reason = self.spec.eager_reason
        elif not sizes:
            reason = "these kernels have no graphs"
        elif self._settings.enforce_eager:
            reason = "--enforce-eager"
        self.eager_reason = self.agree_on(reason)
        if self.eager_reason:
            return
        capture = partial(
            DecodeGraphs,
            caches=self.caches,
            kernels=self.kernels,
            max_model_len=config.max_model_len,
            vocab_size=self.spec.vocab_size,
            capture=self.capture,
        )
        try:
            model = WithHead(self.model) if self._captures_head else self.model
            graphs = capture(model, sizes=sizes)
            self.eager_reason = self.agree_on(graphs.find_difference())
            self.graphs = None if self.eager_reason else graphs
            if self.graphs and self.proposer:
                sizes = self.kernels.graph_sizes(limits.max_draft_rows)
                graphs = capture(self.proposer.drafter, sizes=sizes)
                self.proposer.eager_reason = graphs.find_difference()
                self.proposer.graphs = None if self.proposer.eager_reason else graphs
        except RuntimeError as error:
            raise ConfigError(
                f"Decode graphs could not be captured ({brief(error)}); use --enforce-eager."
            ) from error

    def describe(self, limits: SchedulerConfig, config: CacheConfig) -> str:
        """Returns the start-up lines that say where the model runs and how memory is divided."""
        where = platform.describe(self.device, self.precision)
        line = f"Running on {where}, {self.kernels.name} kernels"
        if self.spec.is_pooling:
            line += ", pooling"
        else:
            line += ", decode graphs" if self.graphs else f", eager decode ({self.eager_reason})"
        if self.proposer and self.proposer.eager_reason:
            line += f", an eager drafter ({self.proposer.eager_reason})"
        if self._settings.load_format == "dummy":
            line += ", with random weights"
        advice = platform.suggest_faster(self._settings, self.kernels, self.precision)
        plan = self.budget.describe(self._settings, limits, config)
        drafts = describe_drafts(self._settings, self.spec, limits)
        return "\n".join(filter(None, [line, advice, drafts, plan, self.spec.note]))

    def require_lora(self, placed: PlacedLora) -> None:
        """Reads an adapter into its slot, unless it is there already."""
        if self._lora_keys.get(placed.slot) != placed.lora.key:
            self._lora_keys.pop(placed.slot, None)  # a load that fails may leave parts of two
            self.load_lora(placed)
            self._lora_keys[placed.slot] = placed.lora.key

    def load_lora(self, placed: PlacedLora) -> None:
        self._loader.load_lora(placed)

    def forward(self, packed: PackedBatch) -> Tensor:
        """Runs the model, and returns the logits of each chunk's last token."""
        batch = packed.unpack()
        if self._captures_head:
            return run_forward(WithHead(self.model), batch, self.caches, self.graphs)
        hidden_states = run_forward(self.model, batch, self.caches, self.graphs)
        if self.proposer:
            self.proposer.keep(hidden_states)
        return self.model.compute_logits(hidden_states)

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
        self._loader.check_kernels(kernels)
        encoder = self._loader.encoder_config
        if encoder:
            checks.check_encoder(encoder_kernels, encoder.head_dim)
