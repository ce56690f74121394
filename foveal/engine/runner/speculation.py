"""Chooses a device's limits on drafts, and says at the start where drafts come from."""

from dataclasses import replace

from foveal.config.scheduler import SchedulerConfig
from foveal.config.settings import Settings
from foveal.config.speculative import FLAG
from foveal.kernels.reference import Kernels
from foveal.models.interfaces import DraftingLoader, ModelLoader, ModelSpec

_MAX_ROWS = {"cpu": 8, "cuda": 64}
# What each of a drafter's tokens costs beyond reading its weights, as a fraction of a step.
_LAUNCH_COSTS = {"cpu": 0, "cuda": 0.05}


def add_draft_limits(
    limits: SchedulerConfig, settings: Settings, model: ModelLoader, kernels: Kernels
) -> SchedulerConfig:
    max_tokens = settings.num_speculative_tokens
    if not max_tokens or limits.is_pooling:
        return limits
    max_rows = _MAX_ROWS[kernels.device.type]
    row_cost = kernels.estimate_row_cost(model.spec.hidden_size)
    limits = replace(
        limits,
        max_draft_tokens=max_tokens,
        max_draft_rows=min(max_rows, limits.max_num_seqs),
        row_cost=max(row_cost, model.spec.expert_share),  # each row reads experts of its own
    )
    if not model.spec.drafter_title:
        return limits
    assert isinstance(model, DraftingLoader)
    num_tokens = min(settings.speculation.num_drafter_tokens, max_tokens, max_rows - 1)
    return replace(
        limits,
        max_draft_rows=min(max_rows, limits.max_num_seqs * (1 + num_tokens)),
        num_drafter_tokens=num_tokens,
        drafter_cost=model.estimate_draft_cost(kernels) + _LAUNCH_COSTS[kernels.device.type],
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
