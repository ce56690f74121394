"""Builds an engine. Everything that can be refused is refused before the weights load."""

from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from foveal.checkpoint import Checkpoint
from foveal.engine import machine
from foveal.engine.budget import plan_budget
from foveal.engine.core import Engine
from foveal.engine.decoder import Decoder, Shape
from foveal.engine.graphs import record_graphs
from foveal.engine.messages import Ready
from foveal.engine.tower import Tower
from foveal.errors import ConfigError, brief
from foveal.kernels.selection import select
from foveal.processors import open_family
from foveal.settings import Settings


def load_engine(settings: Settings, checkpoint: Checkpoint) -> tuple[Engine, Ready]:
    family = open_family(checkpoint)
    shape, counts = Shape.of(family.config), checkpoint.count_weights()
    stored = _stored_dtype(set(counts))
    device = machine.choose_device(settings.device)
    dtype = machine.choose_dtype(settings.dtype, device, stored)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    heads = (shape.num_heads, shape.num_kv_heads, shape.head_dim)
    widths = (shape.hidden_size, shape.intermediate_size)
    kernels, warning = select(settings.kernels, device, dtype, heads, widths)

    weight_bytes = counts.total() * kernels.weight_size(stored)
    available = _available_memory(settings, device)
    budget = plan_budget(settings, family, kernels, weight_bytes, available)

    model = _load_weights(checkpoint, stored)
    decoder = Decoder(model, shape, kernels, budget.capacity.num_blocks)
    tower = Tower(model, family, kernels)
    graphs = None if settings.enforce_eager else record_graphs(decoder, budget.capacity)
    engine = Engine(decoder, tower, budget.capacity, settings.encoder_cache_bytes, graphs)
    where = f"{device} ({torch.get_num_threads()} threads)" if device.type == "cpu" else device
    summary = f"Running on {where} in {str(dtype).removeprefix('torch.')}, {kernels.name} kernels"
    summary += ", decode graphs" if graphs else ", eager decode"
    return engine, Ready(budget.capacity, f"{summary}\n{budget}", warning)


def _stored_dtype(names: set[str]) -> torch.dtype:
    """A type that holds every weight exactly. Configs often state another."""
    floats = names & {"BF16", "F16", "F32", "F64"}
    if floats == {"BF16"}:
        return torch.bfloat16
    return torch.float16 if floats == {"F16"} else torch.float32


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


def _load_weights(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    try:
        model, report = AutoModelForImageTextToText.from_pretrained(
            checkpoint.folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"The weights of {checkpoint.name} do not fit its config ({brief(error)})."
        ) from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise ConfigError(
            f"{checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}; "
            "download the checkpoint again."
        )
    return model.requires_grad_(False).eval()
