"""Starts an engine: estimate, load, profile, allocate, capture graphs."""

from functools import partial

from foveal.config.checkpoint import Checkpoint
from foveal.config.settings import Settings
from foveal.engine.core import EngineCore
from foveal.engine.messages import Ready
from foveal.engine.runner.model_runner import ModelRunner
from foveal.engine.scheduling.scheduler import Scheduler
from foveal.engine.structured_output import StructuredOutputManager
from foveal.processors.vocabulary import load_vocabulary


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
    return EngineCore(scheduler, runner, grammars), ready


def _make_runner(settings: Settings, checkpoint: Checkpoint) -> ModelRunner:
    if settings.tensor_parallel_size == 1:
        return ModelRunner(settings, checkpoint)
    from foveal.engine.parallel.runner import TensorParallelRunner

    return TensorParallelRunner(settings, checkpoint)
