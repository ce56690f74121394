"""Runs the work on callers' grammars in other processes, so that slow work delays no quick work.

Nobody can tell a slow schema by its looks. So all work gets a short try, and what needs longer
starts again in a queue with a longer limit and processes of its own.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import PriorityQueue
from typing import Generic, TypeVar, cast

from foveal.errors import OverloadedError
from foveal.utils.forks import Failure
from foveal.utils.process import Interruption, ProcessPool

Result = TypeVar("Result")

_MAX_WAIT_SECONDS = 60
_MAX_RUN_SECONDS = 40  # by the clock, as a busy machine stretches CPU time


@dataclass(frozen=True)
class Tier:
    cpu_seconds: float
    num_processes: int
    niceness: int = 0
    # Interrupting ends the process, and short work is over sooner than another has started.
    is_interruptible: bool = False


_TIERS = (
    Tier(cpu_seconds=0.1, num_processes=2),
    Tier(cpu_seconds=1, num_processes=1),
    Tier(cpu_seconds=10, num_processes=2, niceness=5, is_interruptible=True),
)


class UnfinishedError(Exception):
    """The work crashed its process, or ran out of time at its longest try."""


@dataclass(frozen=True)
class Finished(Generic[Result]):
    result: Result
    num_tries: int


@dataclass(eq=False)
class _Try:
    work: Callable[[], object]
    arrived_at: float
    future: Future[object] = field(default_factory=Future)
    interruption: Interruption = field(default_factory=Interruption)

    def __lt__(self, other: "_Try") -> bool:
        """Puts the newest first, so that no backlog, however long, stands before a new caller."""
        return self.arrived_at > other.arrived_at


class _TierQueue:
    def __init__(self, tier: Tier) -> None:
        self._tier = tier
        self._waiting: PriorityQueue[_Try] = PriorityQueue()
        self._threads = ThreadPoolExecutor(tier.num_processes, "foveal-grammars")
        self._processes = ProcessPool("foveal.grammar.worker", _MAX_RUN_SECONDS)

    async def run(self, work: Callable[[], object], arrived_at: float) -> object:
        attempt = _Try(work, arrived_at)
        self._waiting.put(attempt)
        self._threads.submit(self._run_next)
        result = asyncio.wrap_future(attempt.future)
        try:
            await asyncio.wait([result], timeout=arrived_at + _MAX_WAIT_SECONDS - time.monotonic())
            if attempt.future.cancel():
                raise OverloadedError(
                    "Too many slow schemas are being compiled. Try again shortly, or send a "
                    "simpler one.",
                    code="overloaded",
                )
            return await result
        except asyncio.CancelledError:
            result.cancel()
            attempt.work = _nothing  # the queue may hold it for a while
            if self._tier.is_interruptible:
                attempt.interruption.set()
            raise

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._processes.close()

    def _run_next(self) -> None:
        attempt = self._waiting.get()
        if not attempt.future.set_running_or_notify_cancel():
            return
        try:
            result = self._processes.call(
                attempt.work,
                self._tier.cpu_seconds,
                self._tier.niceness,
                interruption=attempt.interruption,
            )
        except EOFError:
            attempt.future.set_result(Failure.CRASHED)
        except Exception as error:
            attempt.future.set_exception(error)
        else:
            attempt.future.set_result(result)


class GrammarPool:
    def __init__(self, tiers: Sequence[Tier] = _TIERS) -> None:
        self._queues = [_TierQueue(tier) for tier in tiers]

    async def run(self, work: Callable[[], Result]) -> Finished[Result]:
        """Runs work that can be pickled and repeated. Cancelling the call stops the work."""
        arrived_at = time.monotonic()
        for num_tries, queue in enumerate(self._queues, 1):
            result = await queue.run(work, arrived_at)
            if result is Failure.CRASHED:
                break
            if result is not Failure.OUT_OF_TIME:
                return Finished(cast(Result, result), num_tries)
        raise UnfinishedError

    def close(self) -> None:
        for queue in self._queues:
            queue.close()


def _nothing() -> None:
    pass
