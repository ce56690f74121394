"""Shows a run's progress: a bar on a terminal, or an occasional line in a log."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from foveal.cli.terminal import escaped

_LOG_SECONDS = 30


def show_status(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{escaped(text)}", end="", file=sys.stderr, flush=True)


def name_of(source: str, page: int | None = None) -> str:
    name = source if len(source) <= 300 else source[:60] + "..."
    return escaped(name.encode(errors="replace").decode()) + (f", page {page}" if page else "")


class Progress:
    """Counts finished items. The total grows with each document's pages, and drops by skips."""

    def __init__(self, total: int) -> None:
        self._total, self._num_done = total, 0
        self._started = self._logged = time.monotonic()
        self._status = ""

    def expect(self, num_more: int) -> None:
        self._total += num_more

    def advance(self) -> None:
        self._num_done += 1
        if not sys.stderr.isatty() and time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            print(self._meter(), file=sys.stderr, flush=True)
        self.draw()

    def set_status(self, text: str) -> None:
        """Shows a text in place of the bar, and restarts the clock so that loading is not timed."""
        self._status, self._started = text, time.monotonic()
        self.draw()

    @contextmanager
    def ticking(self) -> Iterator[None]:
        """Keeps the bar's clock moving between items, and clears the bar at the end."""

        async def keep_drawing() -> None:
            while True:
                self.draw()
                await asyncio.sleep(1)

        task = asyncio.create_task(keep_drawing())
        try:
            yield
        finally:
            task.cancel()
            show_status("")

    def draw(self) -> None:
        show_status(self._status or self._meter())

    def report(self, source: str, page: int | None, text: str, is_error: bool = False) -> None:
        show_status("")
        text = escaped(text, keep="" if is_error else "\n\t")
        line = f"{'error: ' * is_error}{name_of(source, page)}: {text}"
        print(line, file=sys.stderr if is_error else sys.stdout, flush=True)
        self.draw()

    def _meter(self) -> str:
        layout = "{n}/{total} |{bar:20}| {elapsed} so far, {remaining} to go"
        elapsed = time.monotonic() - self._started
        return str(tqdm.format_meter(self._num_done, self._total or 1, elapsed, bar_format=layout))
