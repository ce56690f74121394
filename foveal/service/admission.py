"""Limits the open requests, in number and in the bytes that they hold."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Generic, Protocol, TypeVar

from foveal.config.settings import Settings
from foveal.errors import EngineError, FovealError, OverloadedError, RequestError, UnavailableError
from foveal.protocol.outputs import Piece

logger = logging.getLogger(__name__)

_BYTES_PER_ENTRY = 200  # for a piece of a reply, and for each of its logprobs
_FREE_REPLY_BYTES = 1 << 20


class Abortable(Protocol):
    def fail(self, error: FovealError) -> None: ...


Request = TypeVar("Request", bound=Abortable)


def loading() -> UnavailableError:
    return UnavailableError("The model is loading. Try again shortly.", code="not_ready")


def restarting() -> UnavailableError:
    return UnavailableError("The engine is restarting. Try again shortly.", code="not_ready")


def shut_down() -> UnavailableError:
    return UnavailableError("The server shut down mid-request.", code="shutting_down")


class AdmissionQueue(Generic[Request]):
    """The open requests. Iterating over it gives them in their order of arrival."""

    def __init__(self, settings: Settings) -> None:
        self.is_closed = False
        self._settings = settings
        self._bytes_held: dict[Request, int] = {}
        self._total_bytes = 0

    def __iter__(self) -> Iterator[Request]:
        return iter(self._bytes_held)

    def __len__(self) -> int:
        return len(self._bytes_held)

    def refusal(self) -> FovealError | None:
        if self.is_closed:
            return UnavailableError("The server is shutting down.", code="shutting_down")
        if len(self) >= self._settings.max_queued_requests:
            return _overloaded(f"{len(self):,} requests (--max-queued-requests)")
        return None

    @contextmanager
    def hold(self, request: Request) -> Iterator[Request]:
        """Counts a request as open until the block ends, and then aborts it."""
        self._bytes_held[request] = 0
        try:
            yield request
        finally:
            request.fail(EngineError("The request was closed."))
            self._total_bytes -= self._bytes_held.pop(request)

    async def drain(self, grace: float) -> None:
        """Takes no more requests, and gives the open ones `grace` seconds to finish."""
        logger.info("Shutting down; requests still open: %d", len(self))
        self.is_closed = True
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self._bytes_held:
                    await asyncio.sleep(0.05)

    def meter_reply(self, request: Request) -> "ReplyMeter":
        return ReplyMeter(partial(self.charge, request), self._settings.max_queued_bytes)

    def charge(self, request: Request, num_bytes: int) -> None:
        if request not in self._bytes_held:  # a download can outlive its request by a moment
            return
        limit = self._settings.max_queued_bytes
        if self._bytes_held[request] + num_bytes > limit:  # retrying would never help
            raise RequestError(
                f"The request needs over {limit:,} bytes (--max-queued-bytes). Send less.",
                code="request_too_large",
            )
        if self._total_bytes + num_bytes > limit:
            raise _overloaded(f"{self._total_bytes:,} bytes of requests (--max-queued-bytes)")
        self._bytes_held[request] += num_bytes
        self._total_bytes += num_bytes


def _overloaded(held: str) -> OverloadedError:
    return OverloadedError(
        f"The server is full, with {held}. Try again shortly.", code="overloaded"
    )


class ReplyMeter:
    """Charges for a reply that is kept whole until its end.

    A short one is free, so that others' greed cannot fail it half-way. None may fill the queue.
    """

    def __init__(self, charge: Callable[[int], None], max_queued_bytes: int) -> None:
        self._charge = charge
        self._max_bytes = max_queued_bytes // 4
        self._num_bytes = 0

    def add(self, piece: Piece) -> None:
        num_logprobs = sum(1 + len(logprob.top) for logprob in piece.logprobs)
        num_bytes = _BYTES_PER_ENTRY * (1 + num_logprobs)
        self._num_bytes += num_bytes
        if self._num_bytes <= _FREE_REPLY_BYTES:
            return
        if self._num_bytes > self._max_bytes:
            raise RequestError(
                f"The reply needs over {self._max_bytes:,} bytes, a quarter of --max-queued-bytes. "
                "Stream it, or ask for fewer tokens or logprobs.",
                code="request_too_large",
            )
        self._charge(num_bytes)
