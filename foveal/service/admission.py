"""The open requests, bounded in number and in the bytes that they hold."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from foveal.config.settings import Settings
from foveal.errors import FovealError, OverloadedError, RequestError, UnavailableError

Holder = TypeVar("Holder")


def loading() -> UnavailableError:
    return UnavailableError("The model is loading. Try again shortly.", code="not_ready")


def restarting() -> UnavailableError:
    return UnavailableError("The engine is restarting. Try again shortly.", code="not_ready")


def cut_short() -> UnavailableError:
    return UnavailableError("The server shut down mid-request.", code="shutting_down")


class AdmissionQueue(Generic[Holder]):
    def __init__(self, settings: Settings) -> None:
        self.is_closed = False
        self._settings = settings
        self._held: dict[Holder, int] = {}
        self._num_bytes = 0

    def __iter__(self) -> Iterator[Holder]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)

    def refusal(self) -> FovealError | None:
        if self.is_closed:
            return UnavailableError("The server is shutting down.", code="shutting_down")
        if len(self) >= self._settings.max_queued_requests:
            return _overloaded(f"{len(self):,} requests (--max-queued-requests)")
        return None

    def add(self, holder: Holder) -> Holder:
        self._held[holder] = 0
        return holder

    def reserve(self, holder: Holder, num_bytes: int) -> None:
        if holder not in self._held:  # a download can outlive its request by a moment
            return
        limit = self._settings.max_queued_bytes
        if self._held[holder] + num_bytes > limit:  # waiting would never help
            raise RequestError(
                f"The request needs over {limit:,} bytes (--max-queued-bytes). Send less.",
                code="request_too_large",
            )
        if self._num_bytes + num_bytes > limit:
            raise _overloaded(f"{self._num_bytes:,} bytes of requests (--max-queued-bytes)")
        self._held[holder] += num_bytes
        self._num_bytes += num_bytes

    def release(self, holder: Holder) -> None:
        self._num_bytes -= self._held.pop(holder)

    async def drain(self, grace: float) -> None:
        """Take no more requests, and give the open ones `grace` seconds to finish."""
        self.is_closed = True
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self._held:
                    await asyncio.sleep(0.05)


def _overloaded(held: str) -> OverloadedError:
    return OverloadedError(
        f"The server is full, with {held}. Try again shortly.", code="overloaded"
    )
