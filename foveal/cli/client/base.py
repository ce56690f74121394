"""What a command can ask of a model, wherever that runs."""

import asyncio
import base64
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import httpx
import numpy as np

from foveal.cli.client.http import Json, ServedModel, check_key, error_of
from foveal.cli.client.retries import Outages, Retries
from foveal.errors import ConfigError, EngineError, FovealError, UnavailableError, brief
from foveal.mm.formats import is_video
from foveal.protocol.chat import Detail, MediaFile
from foveal.protocol.outputs import Piece
from foveal.protocol.pooling import Vectors, normalized

Request = Json  # a chat request, in which the `url` of an image or a video is a MediaFile


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    probabilities: dict[str, float] | None = None  # of the choices, if it is one of them
    confidence: float | None = None
    mean_logprob: float | None = None  # of its tokens, if the request asked for those

    @property
    def percentage(self) -> str:
        """What is printed after a choice."""
        return f" ({self.probabilities[self.text]:.1%})" if self.probabilities else ""

    @property
    def usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }


@dataclass(frozen=True)
class Callbacks:
    """Functions that follow one answer's progress."""

    on_piece: Callable[[Piece], None] = lambda _: None
    on_tiles: Callable[[int, int], None] | None = None  # those done, and in all


class Client(ABC):
    """Sends requests to a model, and tries them again as `Retries` says."""

    max_images: float = math.inf  # in one request, as far as is known
    takes_pages = False  # as a DocumentPage. Otherwise a page has to be sent as an image.

    def __init__(self, name: str) -> None:
        self._name = name  # of the server, in messages
        self._outages = Outages(name)
        self.num_retries = 0

    @abstractmethod
    async def list_models(self) -> list[ServedModel]:
        """Returns the models, of which the first is the default. It loads none."""

    @abstractmethod
    async def find_model(self) -> ServedModel:
        """Returns the model that `chat` asks. It loads none."""

    @abstractmethod
    async def switch_model(self, name: str) -> None:
        """Asks another model from now on. If that raises RequestError, nothing has changed."""

    @abstractmethod
    async def start(self) -> None:
        """Gets ready now, which the first request would otherwise wait for."""

    @abstractmethod
    async def aclose(self) -> None: ...

    async def chat(self, request: Request, callbacks: Callbacks | None = None) -> Answer:
        """Returns a chat's answer. One whose text `callbacks` have seen is not begun again."""
        await self.start()
        is_shown = False

        def on_piece(piece: Piece) -> None:
            nonlocal is_shown
            if callbacks:
                is_shown = is_shown or bool(piece.text)
                callbacks.on_piece(piece)

        followers = replace(callbacks or Callbacks(), on_piece=on_piece)
        retries = Retries(self._outages)
        while True:
            try:
                return await self._chat_once(request, followers)
            except FovealError as error:
                if is_shown or not await retries.wait_after(error):
                    raise
            self.num_retries += 1

    async def embed(
        self,
        content: str | list[Json],
        input_type: str | None = None,
        max_image_tokens: int | None = None,
    ) -> Vectors:
        """Returns the vector of a text or of some parts, with a length of one."""
        request = {
            "input": [content if isinstance(content, str) else {"content": content}],
            "input_type": input_type,
            "max_image_tokens": max_image_tokens,
        }
        response = await self._ask("embeddings", request)
        try:
            return normalized(np.array(response.json()["data"][0]["embedding"], np.float32))
        except (ValueError, LookupError, TypeError) as error:
            raise EngineError(f"The server's reply has no vector ({brief(error)}).") from None

    async def decide(self, request: Request) -> Answer:
        """Returns the answer to a request for /v1/decisions that has one question of choice."""
        response = await self._ask("decisions", request)
        try:
            reply = response.json()
            (answer,) = reply["answers"]
            return Answer(
                text=answer["choice"],
                finish_reason="stop",
                prompt_tokens=reply["usage"]["input_tokens"],
                completion_tokens=reply["usage"]["output_tokens"],
                probabilities={one["value"]: one["probability"] for one in answer["probabilities"]},
                confidence=answer["confidence"],
            )
        except (ValueError, LookupError, TypeError) as error:
            raise EngineError(f"The server's reply has no choice ({brief(error)}).") from None

    async def _ask(self, path: str, request: Request) -> httpx.Response:
        """Posts a request to the model, and raises if it is refused."""
        model = await self.find_model()
        request = {"model": model.name, **request}
        body = await asyncio.to_thread(lambda: json.dumps(with_data_urls(request)).encode())
        response = await self.post(path, body)
        if not response.is_success:
            raise error_of(response)
        return response

    async def post(self, path: str, body: bytes) -> httpx.Response:
        """Sends JSON to a route under /v1, and returns the last reply, which may be a refusal."""
        await self.start()
        headers = {"content-type": "application/json"}
        retries = Retries(self._outages)
        while True:
            try:
                response = await self._routes().post(path, content=body, headers=headers)
            except httpx.TransportError as error:
                if not await retries.wait_after(UnavailableError(brief(error))):
                    raise ConfigError(
                        f"{self._name} was lost ({brief(error)}); once it is back, the same "
                        "command goes on from here."
                    ) from None
            else:
                check_key(response)
                if response.is_success or not await retries.wait_after(error_of(response)):
                    return response
            self.num_retries += 1

    @abstractmethod
    async def _chat_once(self, request: Request, callbacks: Callbacks) -> Answer: ...

    @abstractmethod
    def _routes(self) -> httpx.AsyncClient: ...


def media_part(file: MediaFile, detail: Detail) -> Json:
    kind = "video_url" if is_video(file.data) else "image_url"
    return {"type": kind, kind: {"url": file, "detail": detail}}


def user_message(files: Iterable[MediaFile], text: str, detail: Detail) -> Json:
    parts = [media_part(file, detail) for file in files]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def with_data_urls(value: Any) -> Any:
    """Returns a request with a data URL in place of each file."""
    match value:
        case MediaFile(data=data):
            media_type = "video/mp4" if is_video(data) else "image/png"  # servers go by the bytes
            return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
        case dict():
            return {name: with_data_urls(item) for name, item in value.items()}
        case list():
            return [with_data_urls(item) for item in value]
    return value


def explained(error: FovealError) -> str:
    """Returns an error's message with flags in place of a request's field names."""
    cause = error.reason
    return f"--schema: {cause}" if (error.param or "").startswith("response_format") else cause
