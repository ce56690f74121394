"""The job runner of describe-image, convert and run-batch."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, Protocol, TypeVar

from foveal.cli.batch.progress import Progress
from foveal.cli.terminal import say


class Named(Protocol):
    @property
    def name(self) -> str: ...


Input = TypeVar("Input")
Item = TypeVar("Item", bound=Named)


class Runner:
    """Runs a job's items, a limited number at a time, and counts what becomes of them.

    An item is one request: about an image, a page or a line. An input is a file or a document that
    has items. The job keeps its own journal, and calls `skip` for what it finds there.
    """

    def __init__(self, progress: Progress, concurrency: int) -> None:
        self.progress = progress
        self.num_done = 0
        self.num_skipped = 0
        self.num_failed = 0
        self._input_limit = asyncio.Semaphore(concurrency)
        self._item_limit = asyncio.Semaphore(concurrency)

    async def run_inputs(
        self, inputs: Iterable[Input], work: Callable[[Input], Coroutine[Any, Any, None]]
    ) -> None:
        """Calls `work`, which opens an input and runs its items, for several inputs at once."""

        async def each_input() -> AsyncIterator[Input]:
            for one in inputs:
                yield one

        await _run_limited(each_input(), work, self._input_limit)

    async def run_items(
        self, items: AsyncIterable[Item], work: Callable[[Item], Awaitable[str | None]]
    ) -> None:
        """Calls `work` for each item. All inputs' items share one limit.

        `work` returns the cause if its item failed, and raises to stop the whole run.
        """

        async def run_item(item: Item) -> None:
            cause = await work(item)
            if cause is None:
                self.num_done += 1
                self.progress.advance()
            else:
                self.fail(item.name, cause)

        await _run_limited(items, run_item, self._item_limit)

    def skip(self, count: int = 1) -> None:
        """Counts items that an earlier run has done."""
        self.num_skipped += count
        self.progress.expect(-count)

    def fail(self, name: str, cause: str) -> None:
        self.num_failed += 1
        say(f"error: {name}: {cause}")
        self.progress.advance()

    def summarise(self, outcome: str) -> int:
        """Prints the counts, with `outcome` after that of the items done. Returns the status."""
        parts = [f"{self.num_done:,} {outcome}"]
        if self.num_skipped:
            parts.append(f"{self.num_skipped:,} done before")
        if self.num_failed:
            parts.append(f"{self.num_failed:,} failed")
        say(f"{', '.join(parts)}.")
        return 1 if self.num_failed else 0


async def _run_limited(
    values: AsyncIterable[Input],
    work: Callable[[Input], Coroutine[Any, Any, None]],
    limit: asyncio.Semaphore,
) -> None:
    """Runs a task for each value, and raises the first error as itself.

    Values are taken only as there is room, so that memory does not grow with their number.
    """
    try:
        async with asyncio.TaskGroup() as tasks:
            async for value in values:
                await limit.acquire()
                task = tasks.create_task(work(value))
                task.add_done_callback(lambda _: limit.release())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
