"""Starts an engine: estimate, load, profile, verify, allocate, capture graphs, and warm up."""

from dataclasses import replace
from functools import partial

from foveal.config.checkpoint import Checkpoint
from foveal.config.model import UnsupportedError
from foveal.config.settings import Settings
from foveal.config.sharing import Sharing
from foveal.engine.core import EngineCore
from foveal.engine.messages import EngineCoreRequest, Ready
from foveal.engine.parity import check_parity
from foveal.engine.runner.draft_limits import list_warnings
from foveal.engine.runner.model_runner import ModelRunner
from foveal.engine.scheduling.scheduler import Scheduler
from foveal.engine.structured_output import StructuredOutputManager
from foveal.errors import ConfigError
from foveal.processors.base import Family
from foveal.processors.registry import open_family, unsupported
from foveal.processors.vocabulary import load_vocabulary
from foveal.protocol.prompt import Prompt
from foveal.protocol.sampling import Sampling


def start_engine(
    settings: Settings,
    checkpoint: Checkpoint,
    promised_context: int | None = None,
    sharing: Sharing | None = None,
) -> tuple[EngineCore, Ready]:
    """Starts an engine. For a restart, `promised_context` is the context of the first start."""
    family = open_family(checkpoint, settings.model_impl)
    try:
        settings = replace(settings, model_impl=family.model_impl)
        return _start(settings, family, promised_context, sharing)
    except UnsupportedError as reason:
        raise unsupported(checkpoint, reason) from reason


def _start(
    settings: Settings, family: Family, promised_context: int | None, sharing: Sharing | None
) -> tuple[EngineCore, Ready]:
    sample = family.make_sample(settings.chat_template)
    grammars = StructuredOutputManager(partial(load_vocabulary, family, settings))
    runner = _make_runner(settings, family.checkpoint, sharing)
    scheduler_config = runner.estimate()  # refuses a model that cannot fit, before it is read
    runner.load()
    cache_config = runner.profile(scheduler_config, promised_context)
    if sample:
        check_parity(runner, scheduler_config, grammars, sample)
    runner.allocate(cache_config)
    runner.capture_graphs(scheduler_config, cache_config)

    scheduler = Scheduler(scheduler_config, cache_config, runner.encoder_cache)
    summary = runner.describe(scheduler_config, cache_config)
    warnings = [runner.warning, *list_warnings(settings, runner.spec)]
    ready = Ready(
        scheduler_config,
        cache_config,
        summary,
        warning=" ".join(filter(None, warnings)) or None,
        is_on_gpu=runner.budget.on_gpu,
        footprint=runner.find_footprint(cache_config),
    )
    engine = EngineCore(scheduler, runner, grammars)
    _warm_up(engine, family.checkpoint)
    if runner.proposer:
        runner.proposer.warm_up(runner.caches)
    return engine, ready


def _warm_up(engine: EngineCore, checkpoint: Checkpoint) -> None:
    """Raises ConfigError unless the model can answer some prompt. One token's fault is allowed."""
    vocab_size = engine.runner.spec.vocab_size
    for token_id in (vocab_size // 8, vocab_size // 4):
        engine.add_request(EngineCoreRequest(-1, Prompt((token_id,)), Sampling(max_tokens=1)))
        outputs = []
        while engine.has_work:
            outputs += engine.step().outputs
        (output,) = outputs
        if not output.error:
            return
    assert output.error
    if output.error.code == "out_of_memory":
        raise ConfigError("Memory ran out in the model's warm-up; lower --kv-cache-tokens.")
    raise ConfigError(
        f"{checkpoint.name} failed its warm-up. {output.error} Its weights may be corrupt, or "
        "overflow in this --dtype; download the checkpoint again, or try --dtype float32."
    )


def _make_runner(
    settings: Settings, checkpoint: Checkpoint, sharing: Sharing | None
) -> ModelRunner:
    if settings.tensor_parallel_size == 1:
        return ModelRunner(settings, checkpoint, sharing=sharing)
    from foveal.engine.parallel.runner import TensorParallelRunner

    return TensorParallelRunner(settings, checkpoint, sharing)
