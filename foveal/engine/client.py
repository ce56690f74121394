"""Runs the engine's process, restarts it if it is lost, and ends every request exactly once."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue

from foveal.config.checkpoint import Checkpoint
from foveal.config.settings import Settings
from foveal.config.sharing import Sharing
from foveal.engine.messages import (
    Abort,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    Ready,
)
from foveal.engine.watchdog import LoadWatchdog, StepWatchdog
from foveal.errors import ConfigError, EngineError, UnavailableError
from foveal.utils import system
from foveal.utils.process import Child, ChildProcess

logger = logging.getLogger(__name__)

_MAX_FAILURES = 5  # in a row, with no finished request or healthy minute between them
_HEALTHY_SECONDS = 60
_FIRST_BACK_OFF = 0.25
_SILENCE = object()


def start_process() -> ChildProcess:
    """Starts an engine's process, which imports its libraries and then waits for a model."""
    system.check_supported()
    return ChildProcess("foveal.engine.worker")


class _Process:
    """The engine's process, with a thread for each pipe so that the event loop never blocks."""

    def __init__(self, child: Child | None = None) -> None:
        self.child = child or start_process()
        self.inbox: asyncio.Queue[Ready | EngineCoreOutputs | ConfigError | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._outbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._unsent: dict[int, EngineCoreRequest | Abort] = {}
        self._unsent_lock = threading.Lock()
        for pump in (self._read, self._write):
            threading.Thread(target=pump, name="foveal-engine-pipe", daemon=True).start()

    def load(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        promised_context: int | None,
        sharing: Sharing | None,
    ) -> None:
        self._outbox.put(lambda: (settings, checkpoint, promised_context, sharing))

    def send(self, messages: Sequence[EngineCoreRequest | Abort]) -> None:
        """Queues messages. An abort cancels an unsent request, so a hung engine piles none up."""
        with self._unsent_lock:
            if not self._unsent:
                self._outbox.put(self._take_unsent)
            for message in messages:
                if not self._unsent.pop(message.id, None):
                    self._unsent[message.id] = message

    async def close(self) -> str:
        self._outbox.put(None)
        self.child.kill()
        return await asyncio.to_thread(self.child.close)

    def _take_unsent(self) -> list[EngineCoreRequest | Abort]:
        with self._unsent_lock:
            messages = list(self._unsent.values())
            self._unsent = {}
        return messages

    def _read(self) -> None:
        with self._ending_on_failure():
            while True:
                self._pass_on(self.child.receive())
        self._pass_on(None)

    def _write(self) -> None:
        with self._ending_on_failure():
            for make_message in iter(self._outbox.get, None):
                self.child.send(make_message())

    def _pass_on(self, message: Ready | EngineCoreOutputs | ConfigError | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.inbox.put_nowait, message)

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """Kills the engine if a pipe's thread fails, or its requests would wait for the timeout."""
        try:
            yield
        except EOFError:  # it has ended already
            pass
        except Exception:
            logger.exception("The pipe to the engine failed.")
            self.child.kill()


class EngineCoreClient:
    """Sends requests to the engine's process, and their outputs to their listeners.

    It starts that process as soon as it is made, so that both processes import at once. A caller
    with slow imports of its own may have started the `child` sooner. `model_name` is for the log
    of a server that has several.
    """

    def __init__(
        self,
        settings: Settings,
        child: Child | None = None,
        sharing: Sharing | None = None,
        model_name: str = "",
    ) -> None:
        self.is_up = False
        self.counts: Counter[str] = Counter()
        self.last_step = EngineCoreOutputs()
        self._settings = settings
        self._sharing = sharing
        self._name = f"The engine of {model_name}" if model_name else "The engine"
        self._promised_context: int | None = None
        self._process = _Process(child)
        self._listeners: dict[int, Callable[[EngineCoreOutput], None]] = {}
        self._watchdog = StepWatchdog(settings.engine_timeout)
        self._poll_seconds = min(settings.engine_timeout / 4, 1)
        self._num_failures = 0

    async def load(self, checkpoint: Checkpoint) -> Ready:
        """Loads a checkpoint whose files are all on disk, so no download counts as a hang."""
        self._checkpoint = checkpoint
        timeout = self._settings.engine_timeout
        self._process.load(self._settings, checkpoint, self._promised_context, self._sharing)
        watchdog = LoadWatchdog(self._process.child.pid, timeout)
        while (reply := await self._receive()) is _SILENCE:
            hang = watchdog.find_hang()
            if hang:
                raise ConfigError(
                    f"The engine hung while loading: it {hang} (--engine-timeout); check the disk "
                    "that holds the model, and run foveal doctor."
                )
        if isinstance(reply, ConfigError):
            raise reply
        if not isinstance(reply, Ready):
            raise ConfigError(
                f"The engine died while loading ({await self._process.close()}); check that there "
                "is memory for the model, and run foveal doctor."
            )
        if reply.warning:
            logger.warning(reply.warning)
        self.is_up = True
        self._watchdog = StepWatchdog(timeout)
        # Requests are checked against this length, so a restarted engine has to offer the same.
        self._promised_context = reply.cache_config.max_model_len
        if self._sharing:
            self._sharing = replace(self._sharing, granted=reply.footprint)
        return reply

    async def run(self, on_loss: Callable[[EngineError], None]) -> None:
        """Delivers outputs, and restarts the engine when needed. Raises after too many failures."""
        while True:
            started = time.monotonic()
            cause = await self._deliver()
            self.is_up = False
            self.last_step = EngineCoreOutputs()
            self._listeners.clear()
            on_loss(EngineError(f"The engine {cause}. Send the request again.", code="engine_lost"))
            try:
                cause += f" ({await self._process.close()})"
            except asyncio.CancelledError:  # its model is being unloaded
                logger.error("%s %s.", self._name, cause)
                raise
            if time.monotonic() - started > _HEALTHY_SECONDS:
                self._num_failures = 0
            await self._restart(f"{self._name} {cause}.")

    @property
    def num_requests(self) -> int:
        """Counts the callers' requests that are open here. One's sequences share a listener."""
        return len(set(self._listeners.values()))

    def submit(
        self, requests: list[EngineCoreRequest], listener: Callable[[EngineCoreOutput], None]
    ) -> None:
        if not self.is_up:
            raise UnavailableError("The engine is restarting. Try again shortly.", code="not_ready")
        self._watchdog.on_submit()
        self._listeners |= {request.id: listener for request in requests}
        self._process.send(requests)

    def abort(self, request_id: int) -> None:
        if self._listeners.pop(request_id, None):
            self._process.send([Abort(request_id)])

    async def close(self) -> None:
        self.is_up = False
        await self._process.close()

    async def _receive(self) -> object:
        """Returns the engine's next message, or _SILENCE when it is time to check on it."""
        try:
            async with asyncio.timeout(self._poll_seconds):
                return await self._process.inbox.get()
        except TimeoutError:
            return _SILENCE

    async def _deliver(self) -> str:
        """Passes outputs to their listeners until the engine is lost, and returns the cause."""
        while not (self._watchdog.has_expired and self._process.inbox.empty()):
            step = await self._receive()
            if step is _SILENCE:
                continue
            if not isinstance(step, EngineCoreOutputs):
                return "stopped unexpectedly"
            self.last_step = step
            self.counts.update(vars(step.stats))
            for output in step.outputs:
                if output.finish_reason:
                    self._num_failures = 0
                listener = self._listeners.get(output.request_id)
                if listener:
                    if output.is_last:
                        del self._listeners[output.request_id]
                    listener(output)
            self._watchdog.on_step(step, bool(self._listeners))
        timeout = self._settings.engine_timeout
        return f"made no progress for {timeout:g} s (--engine-timeout) and was stopped"

    async def _restart(self, failure: str) -> None:
        while True:
            self._num_failures += 1
            if self._num_failures == _MAX_FAILURES:
                raise EngineError(
                    f"{failure} That is {_MAX_FAILURES} failures in a row; giving up."
                )
            back_off = _FIRST_BACK_OFF * 2 ** (self._num_failures - 1)
            logger.error("%s Restarting it in %g s.", failure, back_off)
            await asyncio.sleep(back_off)
            self.counts["restarts"] += 1
            self._process = _Process()
            try:
                await self.load(self._checkpoint)
            except ConfigError as error:
                failure = str(error)
                await self._process.close()
            else:
                logger.info("%s is back.", self._name)
                return
