"""The one retry policy: which failures are tried again, and for how long.

| After                                    | A request is sent again |
| ---------------------------------------- | ----------------------- |
| The model is loading                     | For an hour             |
| The server is full or away               | For two minutes         |
| The engine failed, or ran out of memory  | Once                    |
| Anything else                            | Never                   |
"""

import asyncio
import math
import time

from foveal.cli.terminal import say
from foveal.errors import ConfigError, EngineError, FovealError, OverloadedError, UnavailableError

LOADING_SECONDS = 3600  # a large model may have to be downloaded first
_BUSY_SECONDS = 120
# A longer pause would only give the next free place to someone else.
_PAUSE_SECONDS = 1
_OUTAGE_GAP_SECONDS = 60  # waits that are closer than this belong to one outage


class Outages:
    """Tells the user of a server's outage once, however many requests wait for its end."""

    def __init__(self, server: str) -> None:
        self.server = server
        self._last_waits: dict[str, float] = {}  # when a request last waited, by the state

    def announce(self, state: str, seconds: float, cause: str = "") -> None:
        now = time.monotonic()
        if now - self._last_waits.get(state, -math.inf) > _OUTAGE_GAP_SECONDS:
            say(f"{self.server} is {state}{cause}. Waiting for up to {seconds / 60:g} minutes.")
        self._last_waits[state] = now


class Retries:
    """The tries that one request has left."""

    def __init__(self, outages: Outages) -> None:
        self._outages = outages
        self._has_failed = False
        self._busy_since: float | None = None
        self._loading_since: float | None = None

    @property
    def has_seen_loading(self) -> bool:
        return self._loading_since is not None

    async def wait_after(self, error: FovealError) -> bool:
        """Waits until the request may be sent again, or returns False if it may not."""
        if error.code == "engine_failed":  # for good
            return False
        if error.code == "not_ready":
            await self.wait_for_loading()
            return True
        if isinstance(error, EngineError) or error.code == "out_of_memory":
            return await self._wait_after_failure()
        if isinstance(error, OverloadedError | UnavailableError):
            return await self._wait_while_busy(error)
        return False

    async def wait_for_loading(self) -> None:
        """Sleeps until the next try, or raises if the model has been loading for too long."""
        if self._loading_since is None:
            self._loading_since = time.monotonic()
        if time.monotonic() - self._loading_since > LOADING_SECONDS:
            raise ConfigError(
                f"{self._outages.server} is still loading its model after {LOADING_SECONDS / 60:g} "
                "minutes; see the server's log, and run the command again once it is ready."
            )
        self._outages.announce("loading its model", LOADING_SECONDS)
        await asyncio.sleep(_PAUSE_SECONDS)

    async def _wait_after_failure(self) -> bool:
        """Allows one more try, as another request may have caused the failure."""
        if self._has_failed:
            return False
        self._has_failed = True
        await asyncio.sleep(_PAUSE_SECONDS)
        return True

    async def _wait_while_busy(self, error: FovealError) -> bool:
        if self._busy_since is None:
            self._busy_since = time.monotonic()
        if time.monotonic() - self._busy_since >= _BUSY_SECONDS:
            return False
        self._outages.announce("not available", _BUSY_SECONDS, cause=f" ({error})")
        await asyncio.sleep(_PAUSE_SECONDS)
        return True
