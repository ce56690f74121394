"""The interface of whatever answers a command's requests, be it a model or a server."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from foveal.errors import ConfigError, EngineError, FovealError, OverloadedError, UnavailableError
from foveal.mm.formats import is_video
from foveal.protocol.chat import Detail, MediaFile
from foveal.protocol.outputs import Piece

Request = dict[str, Any]  # a chat request, in which each image's `url` is a Picture

# These errors would recur for every image, so they stop the run.
_FATAL_CODES = {
    *("invalid_grammar", "images_not_supported", "chat_template_error", "invalid_value"),
    *("invalid_api_key", "model_not_found", "not_found", "engine_failed"),
}
_RETRY_SECONDS = 120  # to wait for a server that is full or restarting


@dataclass(frozen=True)
class Picture:
    file: MediaFile
    page: int | None = None  # of a document


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int

    @property
    def usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}


@dataclass(frozen=True)
class Watcher:
    """Callbacks that follow one answer's progress."""

    on_piece: Callable[[Piece], None] = lambda _: None
    on_tiles: Callable[[int, int], None] | None = None  # those done, and in all


class Asker(Protocol):
    async def name_model(self) -> str: ...

    async def start(self) -> None:
        """Gets ready now, which the first question would otherwise wait for."""

    async def ask(self, request: Request, watcher: Watcher) -> Answer: ...

    async def aclose(self) -> None: ...


def user_message(pictures: Iterable[Picture], text: str, detail: Detail) -> dict[str, Any]:
    kinds = ((p, "video_url" if is_video(p.file.data) else "image_url") for p in pictures)
    images = [{"type": kind, kind: {"url": p, "detail": detail}} for p, kind in kinds]
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}


def map_pictures(value: Any, change: Callable[[Picture], object]) -> Any:
    """Returns a request with each picture changed, in order."""
    match value:
        case Picture():
            return change(value)
        case dict():
            return {name: map_pictures(item, change) for name, item in value.items()}
        case list():
            return [map_pictures(item, change) for item in value]
    return value


async def ask_patiently(asker: Asker, request: Request) -> Answer:
    """Waits for a server that is full or restarting. An error of every request is a ConfigError."""
    deadline, was_retried = time.monotonic() + _RETRY_SECONDS, False
    while True:
        try:
            return await asker.ask(request, Watcher())
        except FovealError as error:
            if error.code in _FATAL_CODES:
                raise ConfigError(explained(error)) from None
            if error.code == "out_of_memory":  # waiting would not help a large item
                error = EngineError(str(error))
            # Retried once, as another request may have caused it.
            if isinstance(error, EngineError) and not was_retried:
                deadline, was_retried = time.monotonic() + _RETRY_SECONDS, True
            elif not isinstance(error, OverloadedError | UnavailableError):
                raise error
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(1)


def explained(error: FovealError) -> str:
    """Returns an error's message with flags in place of a request's field names."""
    cause = str(error).removeprefix(f"{error.param}: ")
    return f"--schema: {cause}" if (error.param or "").startswith("response_format") else cause
