"""Compares a model's answer in the engine with that of its own forward pass."""

from dataclasses import replace

import torch

from foveal.config.cache import BLOCK_SIZE, CacheConfig, CacheKind, PoolSize
from foveal.config.generic import refusing
from foveal.config.model import UnsupportedError
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.core import EngineCore
from foveal.engine.messages import EngineCoreRequest, Token
from foveal.engine.runner.model_runner import ModelRunner
from foveal.engine.scheduling.scheduler import Scheduler
from foveal.engine.structured_output import StructuredOutputManager
from foveal.errors import ConfigError
from foveal.models.interfaces import VerifiableModel
from foveal.processors.base import Sample
from foveal.protocol.prompt import Prompt
from foveal.protocol.sampling import Sampling

_NUM_TOKENS = 3
_NUM_CHUNKS = 3
_NUM_STATES = 8
_SAMPLING = Sampling(max_tokens=_NUM_TOKENS, temperature=0, logprobs=True, top_logprobs=20)


def check_parity(
    runner: ModelRunner, limits: SchedulerConfig, grammars: StructuredOutputManager, sample: Sample
) -> None:
    """Raises UnsupportedError unless the likeliest tokens' log-probabilities agree.

    It uses small caches of its own, so it is run before the real ones are allocated.
    """
    assert isinstance(runner.model, VerifiableModel)
    assert runner.encoder_runner
    with refusing("it cannot encode one image alone"), torch.inference_mode():
        for placed in sample.prompt.tiles:
            (embeddings,) = runner.encoder_runner.encoder.encode([placed.tile])
            runner.encoder_cache.put(placed.key, embeddings)
    tokens = _answer(runner, limits, grammars, sample.prompt)
    token_ids = [token.id for token in tokens]
    with refusing("its own forward pass fails"):
        logits = runner.model.compute_reference_logits(sample.inputs, token_ids)
    logits = logits.float().cpu()
    top = torch.tensor([token.top_logprobs for token in tokens], dtype=torch.float64)
    expected = logits.log_softmax(1).gather(1, top[..., 0].long())
    error = float(((top[..., 1] - expected).abs().mean(1) / logits.std(1)).max())
    if not error <= runner.precision.tolerance:
        raise UnsupportedError(
            f"its logits in the engine are {error:.1%} off those of its own forward pass"
        )


def _answer(
    runner: ModelRunner, limits: SchedulerConfig, grammars: StructuredOutputManager, prompt: Prompt
) -> list[Token]:
    """Answers in chunks and beside another request, so that a layer which mixes them is found."""
    length = len(prompt.token_ids) + _NUM_TOKENS
    size = PoolSize(length // BLOCK_SIZE + 3)
    kinds = {CacheKind.FULL} | {spec.kind for spec in runner.model.cache_specs}
    pools = dict.fromkeys(kinds, size)
    if CacheKind.RECURRENT in pools:
        pools[CacheKind.RECURRENT] = PoolSize(_NUM_STATES)
    caches = CacheConfig(length, pools, runner.spec.sliding_window)
    runner.allocate(caches)
    budget = min(limits.max_num_batched_tokens, length // _NUM_CHUNKS)
    limits = replace(limits, max_num_seqs=2, max_num_batched_tokens=max(2, budget))
    engine = EngineCore(Scheduler(limits, caches, runner.encoder_cache), runner, grammars)
    engine.add_request(EngineCoreRequest(-1, Prompt(prompt.token_ids[-5:]), _SAMPLING))
    engine.add_request(EngineCoreRequest(-2, prompt, _SAMPLING))
    outputs = []
    while engine.has_work:
        outputs += engine.step().outputs
    runner.caches = []
    for tile in prompt.tiles:
        runner.encoder_cache.discard(tile.key)
    error = next((output.error for output in outputs if output.error), None)
    if error:
        if error.code == "out_of_memory":
            raise ConfigError("Memory ran out in the model's start-up check; use a smaller model.")
        raise UnsupportedError(f"it fails in the engine: {str(error).rstrip('.')}")
    return [token for output in outputs if output.request_id == -2 for token in output.tokens]
