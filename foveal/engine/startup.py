"""Builds an engine. Everything that can be refused is refused before the weights load."""

from dataclasses import replace

import torch

from foveal.config.checkpoint import Checkpoint
from foveal.config.settings import Settings
from foveal.engine.core import EngineCore
from foveal.engine.messages import Capacity, Ready
from foveal.engine.runner import platform
from foveal.engine.runner.graphs import record_graphs
from foveal.engine.runner.memory import plan_budget
from foveal.engine.structured_output import StructuredOutputManager
from foveal.errors import ConfigError
from foveal.kernels.selection import select
from foveal.models.decoder import Decoder
from foveal.models.vision.encoder import Tower
from foveal.models.weights import Weights, open_weights
from foveal.processors.base import Family, VisionFamily
from foveal.processors.processor import Processor
from foveal.processors.registry import open_family
from foveal.processors.vocabulary import guidance_vocabulary


def load_engine(settings: Settings, checkpoint: Checkpoint) -> tuple[EngineCore, Ready]:
    family = open_family(checkpoint)
    loader = Loader(settings, family, open_weights(family, settings.load_format))
    capacity = loader.budget.capacity
    return loader.assemble(*loader.load(capacity), capacity)


class Loader:
    """Making one chooses the device and the kernels, and plans the memory."""

    def __init__(self, settings: Settings, family: Family, weights: Weights) -> None:
        self._settings, self._family, self._weights = settings, family, weights
        device = platform.choose_device(settings.device)
        if settings.quantization and device.type != "cpu":
            raise ConfigError(
                "--quantization int8 runs on a CPU only; leave it out, or use --device cpu."
            )
        dtype = platform.choose_dtype(
            settings.dtype, device, weights.dtype, family.model_config.architecture.overflows_float16
        )
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._kernels, self._warning = select(
            settings.kernels, device, dtype, family.model_config, bool(settings.quantization)
        )
        weight_bytes = weights.count * self._kernels.weight_size(weights.dtype)
        available = _available_memory(settings, device)
        self.budget = plan_budget(settings, family, self._kernels, weight_bytes, available)

    def load(self, capacity: Capacity) -> tuple[Decoder, Tower | None]:
        family, kernels, tidy = self._family, self._kernels, self._weights.tidy
        model = self._weights.load()
        decoder = Decoder(model, family.model_config, kernels, capacity, tidy)
        tower = Tower(model, family, kernels, tidy) if isinstance(family, VisionFamily) else None
        tidy()
        return decoder, tower

    def assemble(
        self, decoder: Decoder, tower: Tower | None, capacity: Capacity
    ) -> tuple[EngineCore, Ready]:
        settings, family, kernels = self._settings, self._family, self._kernels
        graphs = None if settings.enforce_eager else record_graphs(decoder, capacity)
        structured_outputs = StructuredOutputManager(
            lambda: guidance_vocabulary(Processor(family, settings.chat_template))
        )
        engine = EngineCore(
            decoder, tower, capacity, settings.encoder_cache_bytes, graphs, structured_outputs
        )
        device, dtype = kernels.device, str(kernels.dtype).removeprefix("torch.")
        where = f"{device} ({torch.get_num_threads()} threads)" if device.type == "cpu" else device
        summary = f"Running on {where} in {dtype}, {kernels.name} kernels"
        summary += ", decode graphs" if graphs else ", eager decode"
        summary += ", with random weights" * (settings.load_format == "dummy")
        budget = replace(self.budget, capacity=capacity)
        return engine, Ready(capacity, f"{summary}\n{budget}", self._warning)


def _available_memory(settings: Settings, device: torch.device) -> int:
    share = settings.gpu_memory_utilization
    if device.type == "cpu":
        if share is not None:
            raise ConfigError(
                "--gpu-memory-utilization does nothing on --device cpu; leave it out, and size "
                "the cache with --kv-cache-tokens, such as 16384."
            )
        return platform.free_memory() // settings.tensor_parallel_size
    free, total = torch.cuda.mem_get_info(device)
    return int(min((share or 0.9) * total, 0.95 * free))
