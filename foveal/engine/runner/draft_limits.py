"""Chooses a device's limits on drafts, and says at the start where drafts come from."""

from dataclasses import replace

from foveal.config.scheduler import SchedulerConfig
from foveal.config.settings import Settings
from foveal.config.speculative import FLAG
from foveal.kernels.reference import Kernels
from foveal.models.interfaces import HasDrafter, ModelLoader, ModelSpec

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
    assert isinstance(model, HasDrafter)
    num_tokens = min(settings.speculation.num_drafter_tokens, max_tokens, max_rows - 1)
    return replace(
        limits,
        max_draft_rows=min(max_rows, limits.max_num_seqs * (1 + num_tokens)),
        num_drafter_tokens=num_tokens,
        drafter_cost=model.estimate_draft_cost(kernels) + _LAUNCH_COSTS[kernels.device.type],
    )


def describe_drafts(settings: Settings, spec: ModelSpec, limits: SchedulerConfig) -> str | None:
    """Returns the start-up line that says what `--speculative-config` has come to."""
    if spec.drafter_title:
        return f"Drafts: up to {limits.num_drafter_tokens} a step from {spec.drafter_title}"
    if settings.speculative_config and limits.max_draft_tokens:
        return f"Drafts: up to {limits.max_draft_tokens} a step from n-grams"
    return None


def list_warnings(settings: Settings, spec: ModelSpec) -> list[str]:
    """Returns a sentence for whatever `--speculative-config` asks in vain."""
    config = settings.speculation
    lines = []
    if config.method != "ngram" and not spec.drafter_title:
        reason = _explain_no_drafter(settings, spec)
        lines.append(f"The method {config.method} of {FLAG} is not used, as {reason}.")
    if config.idle_keys:
        names = ", ".join(config.idle_keys)
        lines.append(f"These entries of {FLAG} have no effect here: {names}.")
    return lines


def _explain_no_drafter(settings: Settings, spec: ModelSpec) -> str:
    config = settings.speculation
    if spec.is_pooling:
        return "this model generates nothing"
    if not settings.num_speculative_tokens:
        return "no draft tokens are allowed"
    if not config.num_drafter_tokens:
        cause = "it is allowed no tokens"
    elif not config.names_a_drafter:
        cause = "foveal has only mtp, Gemma 4's assistants and ngram"
    elif settings.tensor_parallel_size > 1:
        cause = "a drafter does not run with --tensor-parallel-size"
    elif settings.model_impl == "transformers":
        cause = "a drafter does not run on the generic backend"
    elif config.names_own_head(settings.model):
        cause = "this checkpoint has no mtp.* tensors that make one layer of Qwen3.5"
    elif config.model:
        cause = f"{config.model} is no Gemma 4 assistant"
    else:
        cause = "it names no model"
    return f"{cause}; drafts come from n-grams"
