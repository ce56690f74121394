"""Shows a run's progress: a bar on a terminal, or an occasional line in a log."""

import asyncio
import math
import sys
import threading

from tqdm import tqdm

from foveal.cli.terminal import escaped

_LAYOUT = "{n}/{total} |{bar:20}| {elapsed} so far, {remaining} to go"
_LOG_SECONDS = 30


class Progress:
    """Counts finished items. The total grows with each document's pages, and drops by skips."""

    def __init__(self, total: int) -> None:
        self._is_terminal = sys.stderr.isatty()
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which os._exit would leak
        self._bar = tqdm(
            total=total,
            bar_format=_LAYOUT,
            leave=False,
            miniters=1,
            smoothing=0,
            delay=0 if self._is_terminal else math.inf,
        )
        self._ticker = asyncio.create_task(self._tick())

    def expect(self, num_more: int) -> None:
        self._bar.total = (self._bar.total or 0) + num_more

    def advance(self) -> None:
        self._bar.update()

    def set_status(self, text: str) -> None:
        """Shows a text in place of the bar, or the bar again. The time between is not counted."""
        self._bar.bar_format = "{desc}" if text else _LAYOUT
        self._bar.set_description_str(escaped(text), refresh=self._is_terminal)
        if not text:
            self._bar.unpause()

    def close(self) -> None:
        self._ticker.cancel()
        self._bar.close()

    async def _tick(self) -> None:
        """Keeps the bar's clock moving between items, or logs the bar if the run has got on."""
        while self._is_terminal:
            await asyncio.sleep(1)
            self._bar.refresh()
        while True:
            num_done = self._bar.n
            await asyncio.sleep(_LOG_SECONDS)
            if self._bar.n > num_done:
                print(self._bar, file=sys.stderr, flush=True)
