"""Bounds the requests in the engine, and the tiles of those that wait to enter it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass

from foveal.protocol.prompt import Prompt
from foveal.service.trace import Trace


@dataclass
class TileBudget:
    """The room for tiles that wait for any of a server's engines."""

    free_bytes: int


class EngineQueue:
    """Limits the requests in the engine, and the preprocessed images that wait for it.

    Tiles are many times their file's size, and are made only once. So when waiting requests hold
    too many bytes of them, later requests with images wait to be preprocessed.
    """

    def __init__(self, num_places: int, budget: TileBudget) -> None:
        self._places = asyncio.Semaphore(num_places)
        self._preprocess_permits = asyncio.Semaphore(num_places)
        self._budget = budget

    async def enter(
        self, build: Callable[[], Awaitable[list[Prompt]]], has_images: bool, trace: Trace
    ) -> list[Prompt]:
        """Builds a request's prompts, and returns them once it has a place. Then call `leave`."""
        with ExitStack() as held:
            if has_images:
                with trace.timing("queue"):
                    await self._preprocess_permits.acquire()
                held.callback(self._preprocess_permits.release)
            prompts = await build()
            num_bytes = sum(prompt.nbytes for prompt in prompts)
            if num_bytes <= self._budget.free_bytes:
                held.close()  # otherwise it keeps its permit while it waits
                self._budget.free_bytes -= num_bytes
                held.callback(self._give_back, num_bytes)
            with trace.timing("queue"):
                await self._places.acquire()
            return prompts

    def leave(self) -> None:
        self._places.release()

    def _give_back(self, num_bytes: int) -> None:
        self._budget.free_bytes += num_bytes
