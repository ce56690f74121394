"""Runs the worst step that a GPU can be given, to learn how much memory that takes.

A CPU skips it. It would add seconds to the start there, and the KV cache already leaves half of the
free memory spare.
"""

from functools import partial
from itertools import chain

import torch

from foveal.config.cache import CacheKind
from foveal.config.scheduler import SchedulerConfig
from foveal.config.settings import Settings
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.runner import memory, platform
from foveal.engine.runner.columns import dummy_batch
from foveal.engine.sampling.logits_processor import Row
from foveal.engine.sampling.sampler import Sampler, count_logprobs
from foveal.engine.scheduling.sequence import Sequence
from foveal.errors import ConfigError, is_out_of_memory
from foveal.kernels.reference import Kernels
from foveal.models.interfaces import LanguageModel, VisionEncoder
from foveal.protocol.prompt import Prompt
from foveal.protocol.sampling import Sampling

_COSTLIEST = Sampling(temperature=1, top_p=0.9, presence_penalty=1, logprobs=True, top_logprobs=20)


@torch.inference_mode()
def measure(
    budget: memory.MemoryBudget,
    settings: Settings,
    limits: SchedulerConfig,
    model: LanguageModel,
    encoder: VisionEncoder | None,
    kernels: Kernels,
) -> None:
    """Replaces the budget's estimates of the activations with measurements."""
    peak_of = partial(platform.measure_peak, kernels.device)
    try:
        budget.decoder_peak = peak_of(partial(_run_decoder, model, kernels, limits))
        if budget.whole_prompt_bytes_per_token:  # its peak grows in step with its tokens
            per_token = budget.decoder_peak / limits.max_num_batched_tokens
            budget.whole_prompt_bytes_per_token = per_token
        if encoder:
            num_pixels = budget.encoder_pixels(memory.fit_context(settings, budget))
            peak = peak_of(partial(encoder.encode_blank, num_pixels))
            budget.encoder_bytes_per_pixel = peak / num_pixels
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(
            "Memory ran out in a trial of the largest step; lower --max-image-tokens, "
            "--max-num-batched-tokens or --max-num-seqs."
        ) from error


def _run_decoder(model: LanguageModel, kernels: Kernels, limits: SchedulerConfig) -> None:
    """Runs and samples as many sequences and tokens as a step can have, on caches of one block."""
    num_decodes = min(limits.max_num_rows, limits.max_num_batched_tokens) - 1
    query_lens = [1] * num_decodes + [limits.max_num_batched_tokens - num_decodes]
    batch = dummy_batch(query_lens, 1, kernels.device)
    caches = memory.allocate_caches(kernels, model.cache_specs, dict.fromkeys(CacheKind, 1))
    for tensor in chain.from_iterable(caches):
        tensor.zero_()  # this step reads slots that it never writes
    hidden_states = model.forward(model.prepare_inputs(batch), batch.metadata, caches)
    logits = model.compute_logits(hidden_states)
    if limits.is_pooling:
        return
    request = EngineCoreRequest(0, Prompt((0,)), _COSTLIEST)
    rows = [Row(Sequence(request, max_model_len=2)) for _ in query_lens]
    Sampler(kernels, len(rows)).sample(logits, rows, count_logprobs(rows, logits.shape[1]))
