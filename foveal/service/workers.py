"""Runs decoding, preprocessing and tokenising in threads, within one budget of memory."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

Result = TypeVar("Result")

_SPARE_THREADS = 2


@dataclass(eq=False)
class _Ticket:
    num_bytes: int
    is_admitted: asyncio.Event = field(default_factory=asyncio.Event)


class WorkerPool:
    """Runs jobs in threads, admitting each by the memory that it needs.

    Jobs start in order within three quarters of the budget, and one beyond that runs alone.
    The last quarter and two threads go to the smallest waiting job, so that it can pass large ones.
    """

    def __init__(self, max_bytes: int) -> None:
        self.width = min(8, os.cpu_count() or 1)  # the most jobs that one request should have
        self._threads = ThreadPoolExecutor(self.width + _SPARE_THREADS, "foveal-inputs")
        self._max_bytes = max_bytes
        self._waiting: list[_Ticket] = []
        self._in_order: list[_Ticket] = []
        self._passing: list[_Ticket] = []

    async def run(
        self,
        work: Callable[[], Result],
        num_bytes: int = 0,
        on_cancel: Callable[[], None] | None = None,
    ) -> Result:
        """Runs the work once there is room. `on_cancel` tells it that its caller has left."""
        ticket = _Ticket(num_bytes)
        loop = asyncio.get_running_loop()
        self._waiting.append(ticket)
        try:
            self._admit()
            await ticket.is_admitted.wait()
            future = self._threads.submit(_call, work)
        except BaseException:
            self._remove(ticket)
            raise

        def on_done(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._remove, ticket)

        future.add_done_callback(on_done)  # a thread goes on even if its request is cancelled
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if on_cancel:
                on_cancel()
            raise

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _admit(self) -> None:
        while self._waiting:
            ticket = self._waiting[0]
            running = self._in_order
            if running and not _fits([*running, ticket], self.width, self._max_bytes * 3 // 4):
                ticket = min(self._waiting, key=lambda waiting: waiting.num_bytes)
                running = self._passing
                if not _fits([*running, ticket], _SPARE_THREADS, self._max_bytes // 4):
                    return
            self._waiting.remove(ticket)
            running.append(ticket)
            ticket.is_admitted.set()

    def _remove(self, ticket: _Ticket) -> None:
        for tickets in (self._waiting, self._in_order, self._passing):
            if ticket in tickets:
                tickets.remove(ticket)
        self._admit()


def _call(work: Callable[[], Result]) -> Result:
    try:
        return work()
    except StopIteration as error:  # which a future cannot hold, so its caller would wait for ever
        raise RuntimeError("an iterator ended too soon") from error


def _fits(tickets: list[_Ticket], max_count: int, max_bytes: int) -> bool:
    return len(tickets) <= max_count and sum(ticket.num_bytes for ticket in tickets) <= max_bytes
