"""The Catalog of a server that has one model, and keeps it loaded."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from foveal.errors import FovealError, RequestError
from foveal.service.admission import loading
from foveal.service.backend import Backend, RequestHandle, Status
from foveal.service.catalog.base import ModelInfo
from foveal.service.trace import Trace


class SingleModel:
    """Offers a Backend under its names, which default to the model's own."""

    def __init__(self, backend: Backend, names: Sequence[str] | None = None) -> None:
        names = names or (backend.settings.model,)
        self.settings = backend.settings
        self.names: Mapping[str, Sequence[str]] = {names[0]: names}
        self._backend = backend

    async def start(self) -> str:
        return await self._backend.start()

    async def watch(self) -> None:
        await self._backend.watch()

    def describe(self, name: str) -> ModelInfo:
        return _describe(self._backend)

    def refusal(self) -> FovealError | None:
        return self._backend.refusal()

    @contextmanager
    def admit(self, trace: Trace) -> Iterator["_Admission"]:
        with self._backend.admit(trace) as handle:
            yield _Admission(self._backend, handle)

    async def statuses(self) -> Mapping[str, Status]:
        status = await self._backend.status()
        return dict.fromkeys(self.names, status) if status else {}

    async def drain(self, grace: float) -> None:
        await self._backend.drain(grace)

    async def aclose(self) -> None:
        await self._backend.aclose()


def _describe(backend: Backend) -> ModelInfo:
    if not backend.max_model_len:
        raise loading()
    return ModelInfo(
        state="loaded",
        facts=backend.facts,
        max_model_len=backend.max_model_len,
        is_on_gpu=backend.is_on_gpu,
    )


class _Admission:
    def __init__(self, backend: Backend, handle: RequestHandle) -> None:
        self._backend = backend
        self._handle = handle

    def charge(self, num_bytes: int) -> None:
        self._handle.charge(num_bytes)

    def select(self, name: str) -> RequestHandle:
        return self._handle

    def describe(self) -> ModelInfo:
        return _describe(self._backend)

    def keep_loaded(self, seconds: float) -> None:
        """Does nothing, as the model stays for longer than any caller asks."""

    async def load(self) -> None:
        """Returns at once, as no request is admitted before the model has loaded."""

    def unload(self) -> None:
        raise RequestError(
            "this server keeps its one model loaded. Start it with --idle-timeout to let that go.",
            param="keep_alive",
            code="unsupported_parameter",
        )
