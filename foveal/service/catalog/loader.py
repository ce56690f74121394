"""Starts and stops the Services of models that load on demand."""

import asyncio
import gc
import logging

from foveal.config.checkpoint import Checkpoint
from foveal.config.settings import Settings
from foveal.config.sharing import Sharing
from foveal.errors import ConfigError
from foveal.service.catalog.entry import Entry
from foveal.service.core import Hosting, Service
from foveal.service.input_processor import load_processor
from foveal.service.model_facts import ModelFacts
from foveal.service.resources import Resources
from foveal.utils import memory
from foveal.utils.fork_server import ForkServer
from foveal.utils.process import Child

logger = logging.getLogger(__name__)


class Loader:
    """Forks each model's engine from one process, and gives every Service the same Resources."""

    def __init__(self, settings: Settings) -> None:
        self._resources = Resources(settings)
        self._forks = ForkServer("foveal.engine.fork_server")

    def warm(self) -> None:
        self._forks.warm()

    async def inspect(self, entry: Entry) -> None:
        """Downloads a model and learns what it can do. Raises ConfigError if it cannot run."""

        def read() -> tuple[Checkpoint, ModelFacts]:
            checkpoint = Checkpoint.of(entry.settings)
            processor = load_processor(entry.settings, checkpoint)
            if entry.settings.load_format != "dummy":
                checkpoint.fetch_weights()
                checkpoint.check_weights()
            return checkpoint, ModelFacts.of(entry.settings, processor)

        entry.checkpoint, entry.facts = await asyncio.to_thread(read)

    async def check_files(self, entry: Entry) -> None:
        """Raises ConfigError if its weights are damaged, or have gone and would be downloaded."""
        if entry.settings.load_format != "dummy":
            await asyncio.to_thread(entry.checkpoint.check_weights)

    async def load(self, entry: Entry, sharing: Sharing) -> str:
        """Starts its Service, and returns the lines for the log."""
        entry.is_loading = True
        try:
            hosting = Hosting(entry.name, entry.checkpoint, self._resources, sharing)
            service = Service(entry.settings, engine_process=await self._fork(), hosting=hosting)
            summary = await service.start()
        finally:
            entry.is_loading = False
        entry.attach(service)
        return summary

    async def unload(self, entry: Entry, reason: str) -> None:
        await entry.detach().aclose()
        gc.collect()  # its tokenizer and its image cache are in cycles
        memory.trim()
        logger.info("Unloaded %s, %s", entry.name, reason)

    async def aclose(self) -> None:
        self._forks.close()
        await self._resources.aclose()

    async def _fork(self) -> Child:
        try:
            return await asyncio.to_thread(self._forks.fork)
        except EOFError:
            raise ConfigError(
                "No process could be started for its engine; check that there is memory, and run "
                "foveal doctor."
            ) from None
