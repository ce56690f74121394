"""Asks a running server."""

import asyncio
import base64
import io

import httpx
from PIL import Image

from foveal.cli.batch.asker import Answer, Picture, Request, Watcher, map_pictures
from foveal.cli.client import Json, Target, check_key, connect, first_model, refusal, stream_chat
from foveal.cli.waiting import ServerWait, is_loading
from foveal.errors import (
    ConfigError,
    EngineError,
    FovealError,
    OverloadedError,
    RequestError,
    UnavailableError,
    brief,
)
from foveal.mm.decoder_pool import DecoderPool
from foveal.mm.formats import is_video
from foveal.protocol.outputs import Piece

_SILENCE = 600  # seconds without data, after which the server counts as lost
_ERRORS: dict[int, type[FovealError]] = {
    404: ConfigError,  # a wrong model or path
    429: OverloadedError,
    **dict.fromkeys([502, 503, 504], UnavailableError),
    **dict.fromkeys([500, 408], EngineError),
}


class ServedAsker:
    def __init__(self, target: Target, decoders: DecoderPool) -> None:
        self._decoders = decoders
        self._client = connect(target)
        self._model = target.model
        self._wait: ServerWait | None = None  # shared by the requests that find it loading

    async def name_model(self) -> str:
        listed = await first_model(self._client)  # this also finds a wrong address at once
        self._model = self._model or listed
        return self._model

    async def start(self) -> None:
        await self.name_model()

    async def ask(self, request: Request, watcher: Watcher) -> Answer:
        body = await asyncio.to_thread(map_pictures, request | {"model": self._model}, self._as_url)
        while True:
            try:
                answer = await self._stream(body, watcher)
            except httpx.HTTPStatusError as error:
                # An engine that restarts loads again, and llama.cpp may list a model early.
                if not is_loading(error.response):
                    raise _refused(error.response) from None
                self._wait = self._wait or ServerWait(self._client.base_url)
                await self._wait.pause_for_loading()
            else:
                self._wait = None
                return answer

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _stream(self, body: Json, watcher: Watcher) -> Answer:
        texts: list[str] = []
        reasons: list[str] = []
        usage: dict[str, int] = {}

        def read(chunk: Json) -> None:
            usage.update(chunk.get("usage") or {})
            for choice in chunk["choices"]:
                texts.append(choice["delta"].get("content") or "")
                reasoning = choice["delta"].get("reasoning_content") or ""
                reasons.extend(filter(None, [choice.get("finish_reason")]))
                watcher.on_piece(Piece(0, texts[-1], reasoning=reasoning))

        try:
            await stream_chat(self._client, body, read, _SILENCE)
            return Answer(
                text="".join(texts),
                finish_reason=reasons[-1],
                prompt_tokens=usage["prompt_tokens"],
                completion_tokens=usage["completion_tokens"],
            )
        except httpx.ConnectError as error:
            raise UnavailableError(f"The server cannot be reached ({brief(error)}).") from None
        except (httpx.RequestError, ValueError, LookupError) as error:
            raise EngineError(f"The server's answer broke off ({brief(error)}).") from None

    def _as_url(self, picture: Picture) -> str:
        data = picture.file.data
        if picture.page:  # rendered here, or the whole document would be sent for each page
            image = Image.fromarray(self._decoders.decode(picture.file, picture.page))
            image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
            data = buffer.getvalue()
        media_type = "video/mp4" if is_video(data) else "image/png"  # servers go by the bytes
        return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _refused(response: httpx.Response) -> FovealError:
    """Returns the error for a refusal. One that every request would get is a ConfigError."""
    check_key(response)
    kind = _ERRORS.get(response.status_code, RequestError)
    try:
        error = response.json()["error"]
        message = error["message"].removeprefix(f"{error['param']}: ")
        return kind(message, param=error["param"], code=error["code"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return kind(f"The server answered {refusal(response)}.")
