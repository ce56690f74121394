"""The Catalog of a server whose models load on demand. It decides which come and which go.

One task loads and unloads, a model at a time, for the request that has waited longest.
"""

import asyncio
import gc
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

from foveal.config.named_model import NamedModel
from foveal.config.settings import ServerSettings
from foveal.config.sharing import Footprint, NoRoomError, Sharing
from foveal.errors import ConfigError, FovealError, brief
from foveal.service.admission import AdmissionQueue, loading, shut_down
from foveal.service.backend import Status
from foveal.service.catalog.base import ModelInfo
from foveal.service.catalog.entry import Entry
from foveal.service.catalog.lease import Lease
from foveal.service.catalog.loader import Loader
from foveal.service.core import tune_process
from foveal.service.trace import Trace

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 10  # for a busy model to finish, before another is told to as well


class ModelManager:
    """Serves several models from a process that it owns."""

    def __init__(self, models: Sequence[NamedModel], options: ServerSettings) -> None:
        self.settings = models[0].settings
        self.names: Mapping[str, Sequence[str]] = {m.names[0]: m.names for m in models}
        self._max_loaded = options.max_loaded_models or len(models)
        self._has_changed = asyncio.Event()
        idle_timeout = options.idle_timeout or math.inf
        entries = [Entry(model, idle_timeout, self._has_changed.set) for model in models]
        self._entries = {entry.name: entry for entry in entries}
        self._queue: AdmissionQueue[Lease] = AdmissionQueue(self.settings)
        self._loader = Loader(self.settings)
        self._managing: asyncio.Task[None] | None = None

    def warm(self) -> None:
        """Begins the engines' imports, which `start` would otherwise begin."""
        self._loader.warm()

    async def start(self) -> str:
        """Downloads and checks every model, and loads the first. Only that one has to work."""
        self.warm()
        first, *others = self._entries.values()
        await self._loader.inspect(first)
        for entry in others:
            try:
                await self._loader.inspect(entry)
            except Exception as error:
                _fail(entry, error, is_final=True)
        gc.collect()  # or the processors that were only inspected would be kept for good
        tune_process()
        summary = await self._loader.load(first, self._find_sharing(first))
        self._managing = asyncio.create_task(self._manage())
        if others:
            summary += f"\nLoaded on demand: {', '.join(entry.name for entry in others)}"
        return summary

    async def watch(self) -> None:
        assert self._managing
        await self._managing

    def describe(self, name: str) -> ModelInfo:
        if not self._managing:
            raise loading()
        return self._entries[name].describe()

    def refusal(self) -> FovealError | None:
        return self._queue.refusal() or (None if self._managing else loading())

    @contextmanager
    def admit(self, trace: Trace) -> Iterator[Lease]:
        error = self.refusal()
        if error:
            raise error
        with closing(Lease(self._entries, self._queue, trace)) as lease, self._queue.hold(lease):
            yield lease

    async def statuses(self) -> Mapping[str, Status]:
        if not self._managing:
            return {}
        return {name: await entry.status() for name, entry in self._entries.items()}

    async def drain(self, grace: float) -> None:
        await self._queue.drain(grace)

    async def aclose(self) -> None:
        self._queue.is_closed = True
        for lease in self._queue:
            lease.fail(shut_down())
        if self._managing:
            self._managing.cancel()
            await asyncio.wait([self._managing])
        for entry in self._loaded:
            await entry.detach().aclose()
        await self._loader.aclose()

    @property
    def _loaded(self) -> list[Entry]:
        """The loaded models, the least recently used first."""
        loaded = (entry for entry in self._entries.values() if entry.service)
        return sorted(loaded, key=lambda entry: entry.last_used)

    async def _manage(self) -> None:
        while True:
            self._has_changed.clear()
            await self._unload_expired()
            awaited = [entry for entry in self._entries.values() if entry.waiting]
            if awaited:
                await self._serve(min(awaited, key=lambda entry: entry.waited_since))
            else:
                await self._wait_for_change()

    async def _wait_for_change(self, deadline: float = math.inf) -> None:
        """Waits for a request to come or go, or for a model's idle time to run out."""
        next_expiry = min(entry.expires_at for entry in self._entries.values())
        deadline = min(deadline, next_expiry)
        seconds = None if deadline == math.inf else deadline - time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._has_changed.wait()

    async def _unload_expired(self) -> None:
        for entry in self._entries.values():
            if entry.service and entry.has_given_up:
                cause = entry.service.supervision.exception()
                await self._loader.unload(entry, f"whose engine could not be restarted: {cause}")
            elif entry.expires_at <= time.monotonic():
                await self._loader.unload(entry, "which was idle")

    async def _serve(self, entry: Entry) -> None:
        """Loads a model for its waiting requests, or fails them."""
        if entry.service:  # its engine has just given up, so it has to be unloaded first
            return
        try:
            await self._loader.check_files(entry)  # before any other model has to leave
            was_refused = False
            while await self._make_room(entry, was_refused):
                try:
                    await self._load(entry)
                    return
                except NoRoomError as error:
                    entry.footprint = error.footprint
                    was_refused = True
        except Exception as error:
            _fail(entry, error)

    async def _load(self, entry: Entry) -> None:
        logger.info("Loading %s", entry.name)
        started = time.monotonic()
        summary = await self._loader.load(entry, self._find_sharing(entry))
        for line in summary.splitlines():
            logger.info(line)
        logger.info("Loaded %s in %.1f s", entry.name, time.monotonic() - started)

    async def _make_room(self, entry: Entry, was_refused: bool) -> bool:
        """Unloads models until this one fits, and says whether any request still wants it.

        If all are answering, one takes no new requests, or a busy server would never have room.
        """
        patience_ends = 0.0
        try:
            while entry.waiting:
                self._has_changed.clear()
                await self._unload_expired()
                rivals = self._find_rivals(entry, was_refused)
                if not rivals:
                    break
                idle = [rival for rival in rivals if rival.is_idle]
                if idle:
                    victim = self._choose_victim(entry, idle)
                    await self._loader.unload(victim, f"to make room for {entry.name}")
                    was_refused = False
                    continue
                if time.monotonic() >= patience_ends or not any(r.is_leaving for r in rivals):
                    _ask_one_to_leave(rivals)
                    patience_ends = time.monotonic() + _PATIENCE_SECONDS
                await self._wait_for_change(patience_ends)
        finally:
            for other in self._loaded:
                other.is_leaving = False
                other.grant()
        return bool(entry.waiting)

    def _find_rivals(self, entry: Entry, was_refused: bool) -> list[Entry]:
        """Returns the loaded models of which one has to leave, or none if there is room.

        An engine that `was_refused` has found less memory than the plans leave.
        """
        loaded = self._loaded
        footprint = entry.footprint
        if footprint and (was_refused or not footprint.fits_beside(_list_footprints(loaded))):
            on_device = [e for e in loaded if e.footprint and footprint.overlaps(e.footprint)]
            if on_device:
                return on_device
        return loaded if len(loaded) >= self._max_loaded else []

    def _choose_victim(self, entry: Entry, idle: list[Entry]) -> Entry:
        """Returns the least recently used model whose leaving is enough, or else of all."""
        for victim in idle:
            staying = [other for other in self._loaded if other is not victim]
            if not entry.footprint or entry.footprint.fits_beside(_list_footprints(staying)):
                return victim
        return idle[0]

    def _find_sharing(self, entry: Entry) -> Sharing:
        others = [
            _count_weight_bytes(other)
            for other in self._entries.values()
            if other is not entry and not other.is_unusable and _may_share_device(entry, other)
        ]
        return Sharing(
            weight_bytes=_count_weight_bytes(entry),
            others_weight_bytes=tuple(sorted(others, reverse=True)[: self._max_loaded - 1]),
            loaded=_list_footprints(self._loaded),
        )


def _ask_one_to_leave(rivals: list[Entry]) -> None:
    """Stops new requests for the model whose answers are youngest, and so likely shortest."""
    staying = [rival for rival in rivals if not rival.is_leaving]
    if staying:
        max(staying, key=lambda rival: rival.busy_since).is_leaving = True


def _list_footprints(entries: list[Entry]) -> tuple[Footprint, ...]:
    return tuple(entry.footprint for entry in entries if entry.footprint)


def _count_weight_bytes(entry: Entry) -> int:
    return entry.facts.weight_bytes // entry.settings.tensor_parallel_size


def _may_share_device(entry: Entry, other: Entry) -> bool:
    devices = {entry.settings.device, other.settings.device}
    return len(devices) == 1 or devices <= {"auto", "cuda", "cuda:0"}


def _fail(entry: Entry, error: Exception, is_final: bool = False) -> None:
    is_expected = isinstance(error, ConfigError)
    cause = str(error) if is_expected else f"It failed unexpectedly ({brief(error)})."
    if is_final:
        cause += " Then restart the server."
    logger.error("%s could not be loaded. %s", entry.name, cause, exc_info=not is_expected)
    entry.fail(cause, is_final)
