"""Chooses a device's limits on drafts, and says at the start where drafts come from."""

from dataclasses import replace
from typing import NamedTuple

from foveal.config.scheduler import SchedulerConfig
from foveal.config.settings import Settings
from foveal.config.speculative import FLAG
from foveal.kernels.reference import Kernels
from foveal.models.interfaces import DraftingLoader, ModelLoader, ModelSpec


class _Costs(NamedTuple):
    """What drafts cost on one kind of device, as fractions of a lone row's step."""

    max_rows: int
    row: float
    drafter_launch: float  # for each of a drafter's tokens, beyond reading its weights


_COSTS = {
    "cpu": _Costs(max_rows=8, row=0.22, drafter_launch=0),
    "cuda": _Costs(max_rows=64, row=0.05, drafter_launch=0.05),
}


def add_draft_limits(
    limits: SchedulerConfig, settings: Settings, model: ModelLoader, kernels: Kernels
) -> SchedulerConfig:
    max_tokens = settings.num_speculative_tokens
    if not max_tokens or limits.is_pooling:
        return limits
    costs = _COSTS[kernels.device.type]
    limits = replace(
        limits,
        max_draft_tokens=max_tokens,
        max_draft_rows=min(costs.max_rows, limits.max_num_seqs),
        row_cost=max(costs.row, model.spec.expert_share),  # each row reads experts of its own
    )
    if not model.spec.drafter_title:
        return limits
    assert isinstance(model, DraftingLoader)
    num_tokens = min(settings.speculation.num_drafter_tokens, max_tokens, costs.max_rows - 1)
    return replace(
        limits,
        max_draft_rows=min(costs.max_rows, limits.max_num_seqs * (1 + num_tokens)),
        num_drafter_tokens=num_tokens,
        drafter_cost=model.estimate_draft_cost(kernels) + costs.drafter_launch,
    )


def describe_speculation(settings: Settings, spec: ModelSpec, limits: SchedulerConfig) -> str:
    """Returns lines that name the drafter, and whatever `--speculative-config` asks in vain."""
    config = settings.speculation
    lines = []
    if spec.drafter_title:
        lines.append(f"Drafts: up to {limits.num_drafter_tokens} a step from {spec.drafter_title}")
    elif config.method != "ngram":
        reason = _explain_no_drafter(settings, spec)
        lines.append(f"The method {config.method} of {FLAG} is not used, as {reason}")
    if config.idle_keys:
        lines.append(f"These entries of {FLAG} have no effect here: {', '.join(config.idle_keys)}")
    return "\n".join(lines)


def _explain_no_drafter(settings: Settings, spec: ModelSpec) -> str:
    config = settings.speculation
    if spec.is_pooling:
        return "this model generates nothing"
    if not (settings.num_speculative_tokens and config.num_drafter_tokens):
        return "no draft tokens are allowed"
    if not config.names_a_drafter:
        cause = "foveal does not have it"
    elif settings.tensor_parallel_size > 1:
        cause = "a drafter does not run with --tensor-parallel-size"
    elif settings.model_impl == "transformers":
        cause = "a drafter does not run on the generic backend"
    elif config.model not in (None, settings.model):
        cause = f"{config.model} is no Gemma 4 assistant"
    else:
        cause = "this checkpoint has no mtp.* tensors of Qwen3.5's kind, and no assistant is named"
    return f"{cause}; drafts come from n-grams"
