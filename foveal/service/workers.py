"""Runs decoding, preprocessing and tokenising in threads, within one budget of memory."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")


class WorkerPool:
    """Large jobs take turns within three quarters of the budget. One beyond that runs alone.

    The last quarter and one thread are left to small jobs, so those never wait for a large one.
    """

    def __init__(self, max_bytes: int) -> None:
        self.width = min(8, os.cpu_count() or 1)  # the most large jobs, or jobs of one request
        self._threads = ThreadPoolExecutor(self.width + 1, "foveal-inputs")
        self._max_small_bytes = max_bytes // 4 // (self.width + 1)
        self._max_large_bytes = max_bytes * 3 // 4
        self._large: list[int] = []  # the bytes of each large job that is running
        self._line, self._has_freed = asyncio.Lock(), asyncio.Event()

    async def run(self, work: Callable[[], Result], num_bytes: int = 0) -> Result:
        if num_bytes <= self._max_small_bytes:
            return await asyncio.wrap_future(self._threads.submit(work))
        async with self._line:
            while self._large and not self._has_room(num_bytes):
                self._has_freed.clear()
                await self._has_freed.wait()
        future, loop = self._threads.submit(work), asyncio.get_running_loop()
        self._large.append(num_bytes)

        def on_done(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._free, num_bytes)

        future.add_done_callback(on_done)  # a thread goes on even if its request is cancelled
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _has_room(self, num_bytes: int) -> bool:
        fits = sum(self._large) + num_bytes <= self._max_large_bytes
        return fits and len(self._large) < self.width

    def _free(self, num_bytes: int) -> None:
        self._large.remove(num_bytes)
        self._has_freed.set()
