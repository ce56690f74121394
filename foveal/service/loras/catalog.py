"""The Catalog of a server that has adapters. It adds their names to those of another Catalog."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from foveal.config.lora_modules import LoraModule
from foveal.config.named_model import NamedModel, without_tag
from foveal.config.settings import ServerSettings
from foveal.errors import ConfigError, FovealError, RequestError, quoted
from foveal.service.backend import RequestHandle, Status
from foveal.service.catalog.base import AdapterInfo, Admission, Catalog, ModelInfo
from foveal.service.loras.reader import LoraReader, ServedLora
from foveal.service.trace import Trace

logger = logging.getLogger(__name__)

MAX_LORAS_SERVED = 1000  # past which none is loaded at run time, as each has a copy on disk


class LoraCatalog:
    """Sends a request for an adapter to that adapter's base model, with the adapter attached."""

    def __init__(
        self, bases: Catalog, models: Sequence[NamedModel], options: ServerSettings
    ) -> None:
        self.settings = bases.settings
        self.names = bases.names
        self._bases = bases
        self._modules = options.lora_modules
        self._allowed_path = options.allowed_lora_path
        self._reader = LoraReader(models)
        self._served: dict[str, ServedLora] = {}
        self._changing = asyncio.Lock()

    async def start(self) -> str:
        """Checks every adapter before any model is loaded, so that a mistake costs little time."""
        for module in self._modules:
            self._served[module.name] = await asyncio.to_thread(self._reader.read_at_start, module)
        summary = await self._bases.start()
        self._list_names()
        return f"{summary}\nAdapters: {', '.join(self._served) or 'none yet'}"

    async def load(self, module: LoraModule, may_replace: bool) -> None:
        """Adds an adapter from under `--allowed-lora-path`. If that fails, nothing changes."""
        assert self._allowed_path
        async with self._changing:
            self._check_name(module.name, may_replace)
            read = self._reader.read_at_run_time
            try:
                served = await asyncio.to_thread(read, module, self._allowed_path)
            except ConfigError as error:
                raise RequestError(str(error), param="lora_path", code="invalid_value") from None
            self._served[module.name] = served
            self._list_names()
        logger.info("Loaded the adapter %r", module.name)

    async def unload(self, name: str) -> None:
        """Removes an adapter. The requests that have begun with it are still answered."""
        async with self._changing:
            self._find(name, "lora_name")
            del self._served[name]
            self._list_names()
        logger.info("Unloaded the adapter %r", name)

    async def watch(self) -> None:
        await self._bases.watch()

    def describe(self, name: str) -> ModelInfo:
        if name in self._bases.names:
            return self._bases.describe(name)
        served = self._find(name, "model")
        return _describe(served, self._bases.describe(served.base))

    def refusal(self) -> FovealError | None:
        return self._bases.refusal()

    @contextmanager
    def admit(self, trace: Trace) -> Iterator[Admission]:
        with self._bases.admit(trace) as admission:
            yield _LoraAdmission(admission, self._find_if_adapter)

    async def statuses(self) -> Mapping[str, Status]:
        return await self._bases.statuses()

    async def drain(self, grace: float) -> None:
        await self._bases.drain(grace)

    async def aclose(self) -> None:
        try:
            await self._bases.aclose()
        finally:
            self._reader.close()

    def _list_names(self) -> None:
        """Replaces `names` whole, since the threads that parse requests read it."""
        self.names = {**self._bases.names, **{name: (name,) for name in self._served}}

    def _find_if_adapter(self, name: str) -> ServedLora | None:
        return None if name in self._bases.names else self._find(name, "model")

    def _find(self, name: str, param: str) -> ServedLora:
        if name not in self._served:
            raise RequestError(
                f"no adapter is named {quoted(name)}. /v1/models lists those that are loaded.",
                param=param,
                code="model_not_found",
            )
        return self._served[name]

    def _check_name(self, name: str, may_replace: bool) -> None:
        models = {alias for aliases in self._bases.names.values() for alias in aliases}
        other_loras = self._served.keys() - {name}
        taken = models | other_loras
        if without_tag(name) in map(without_tag, taken):
            fault = f"{quoted(name)} is another model's name. Choose another."
        elif name in self._served and not may_replace:
            fault = f"{quoted(name)} is loaded already. Set load_inplace to replace it."
        elif name not in self._served and len(self._served) >= MAX_LORAS_SERVED:
            fault = f"{MAX_LORAS_SERVED:,} adapters are loaded, which is the most. Unload one."
        else:
            return
        raise RequestError(fault, param="lora_name", code="invalid_value")


class _LoraAdmission:
    def __init__(self, base: Admission, find: Callable[[str], ServedLora | None]) -> None:
        self._base = base
        self._find = find
        self._served: ServedLora | None = None

    def charge(self, num_bytes: int) -> None:
        self._base.charge(num_bytes)

    def select(self, name: str) -> RequestHandle:
        self._served = self._find(name)
        if not self._served:
            return self._base.select(name)
        handle = self._base.select(self._served.base)
        handle.scope.lora = self._served.lora
        handle.trace.lora = name
        return handle

    def describe(self) -> ModelInfo:
        info = self._base.describe()
        return _describe(self._served, info) if self._served else info

    def keep_loaded(self, seconds: float) -> None:
        self._base.keep_loaded(seconds)

    async def load(self) -> None:
        await self._base.load()

    def unload(self) -> None:
        self._base.unload()


def _describe(served: ServedLora, base: ModelInfo) -> ModelInfo:
    """Describes an adapter, which has its base's state and can do what that can."""
    stamp = served.lora.stamp
    facts = replace(
        base.facts,
        weight_bytes=stamp.size,
        modified_at=stamp.modified_ns / 1e9,
        digest=hashlib.sha256(f"{base.facts.digest} {served.digest}".encode()).hexdigest(),
    )
    adapter = AdapterInfo(served.module.path, served.base, served.digest)
    return replace(base, facts=facts, adapter=adapter)
