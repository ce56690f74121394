"""Starts an engine: estimate, load, profile, allocate, capture graphs, and warm up."""

from functools import partial

from foveal.config.checkpoint import Checkpoint
from foveal.config.settings import Settings
from foveal.engine.core import EngineCore
from foveal.engine.messages import EngineCoreRequest, Ready
from foveal.engine.runner.model_runner import ModelRunner
from foveal.engine.scheduling.scheduler import Scheduler
from foveal.engine.structured_output import StructuredOutputManager
from foveal.errors import ConfigError
from foveal.processors.vocabulary import load_vocabulary
from foveal.protocol.prompt import Prompt
from foveal.protocol.sampling import Sampling


def start_engine(settings: Settings, checkpoint: Checkpoint) -> tuple[EngineCore, Ready]:
    runner = _make_runner(settings, checkpoint)
    scheduler_config = runner.estimate()  # refuses a model that cannot fit, before it is read
    runner.load()
    cache_config = runner.profile(scheduler_config)
    runner.allocate(cache_config)
    runner.capture_graphs(scheduler_config, cache_config)

    scheduler = Scheduler(scheduler_config, cache_config, runner.encoder_cache)
    grammars = StructuredOutputManager(partial(load_vocabulary, checkpoint, settings.chat_template))
    summary = runner.describe(scheduler_config, cache_config)
    ready = Ready(scheduler_config, cache_config, summary, runner.warning)
    engine = EngineCore(scheduler, runner, grammars)
    _warm_up(engine, checkpoint)
    return engine, ready


def _warm_up(engine: EngineCore, checkpoint: Checkpoint) -> None:
    """Raises ConfigError unless the model can answer some prompt. One token's fault is allowed."""
    vocab_size = engine.runner.config.vocab_size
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


def _make_runner(settings: Settings, checkpoint: Checkpoint) -> ModelRunner:
    if settings.tensor_parallel_size == 1:
        return ModelRunner(settings, checkpoint)
    from foveal.engine.parallel.runner import TensorParallelRunner

    return TensorParallelRunner(settings, checkpoint)
