"""Builds an engine. Everything that can be refused is refused before the weights load."""

import torch

from foveal.checkpoint import Checkpoint
from foveal.engine import machine
from foveal.engine.budget import plan_budget
from foveal.engine.core import Engine
from foveal.engine.decoder import Decoder
from foveal.engine.graphs import record_graphs
from foveal.engine.guides import Guides
from foveal.engine.messages import Ready
from foveal.engine.tower import Tower
from foveal.engine.weights import RandomWeights, StoredWeights
from foveal.errors import ConfigError
from foveal.kernels.selection import select
from foveal.processors import open_family
from foveal.processors.family import VisionFamily
from foveal.processors.processor import Processor
from foveal.processors.vocabulary import guidance_vocabulary
from foveal.settings import Settings


def load_engine(settings: Settings, checkpoint: Checkpoint) -> tuple[Engine, Ready]:
    family, is_dummy = open_family(checkpoint), settings.load_format == "dummy"
    weights = RandomWeights(family) if is_dummy else StoredWeights(family)
    device = machine.choose_device(settings.device)
    if settings.quantization and device.type != "cpu":
        raise ConfigError(
            "--quantization int8 runs on a CPU only; leave it out, or use --device cpu."
        )
    dtype = machine.choose_dtype(
        settings.dtype, device, weights.dtype, family.shape.style.overflows_float16
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    kernels, warning = select(
        settings.kernels, device, dtype, family.shape, bool(settings.quantization)
    )

    weight_bytes = weights.count * kernels.weight_size(weights.dtype)
    available = _available_memory(settings, device)
    budget = plan_budget(settings, family, kernels, weight_bytes, available)

    model = weights.load()
    decoder = Decoder(model, family.shape, kernels, budget.capacity, weights.tidy)
    tower = (
        Tower(model, family, kernels, weights.tidy) if isinstance(family, VisionFamily) else None
    )
    weights.tidy()
    graphs = None if settings.enforce_eager else record_graphs(decoder, budget.capacity)
    guides = Guides(lambda: guidance_vocabulary(Processor(family, settings.chat_template)))
    engine = Engine(decoder, tower, budget.capacity, settings.encoder_cache_bytes, graphs, guides)
    where = f"{device} ({torch.get_num_threads()} threads)" if device.type == "cpu" else device
    summary = f"Running on {where} in {str(dtype).removeprefix('torch.')}, {kernels.name} kernels"
    summary += ", decode graphs" if graphs else ", eager decode"
    summary += ", with random weights" * is_dummy
    return engine, Ready(budget.capacity, f"{summary}\n{budget}", warning)


def _available_memory(settings: Settings, device: torch.device) -> int:
    share = settings.gpu_memory_utilization
    if device.type == "cpu":
        if share is not None:
            raise ConfigError(
                "--gpu-memory-utilization does nothing on --device cpu; leave it out, and size "
                "the cache with --kv-cache-tokens, such as 16384."
            )
        return machine.free_memory()
    free, total = torch.cuda.mem_get_info(device)
    return int(min((share or 0.9) * total, 0.95 * free))
