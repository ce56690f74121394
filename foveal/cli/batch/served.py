"""Asks a running server."""

import asyncio
import base64
import io

import httpx
from PIL import Image

from foveal.cli.batch.asker import Answer, Picture, Request, Watcher, map_pictures
from foveal.cli.client import Json, Target, connect, first_model, refusal, stream_chat
from foveal.errors import (
    EngineError,
    FovealError,
    OverloadedError,
    RequestError,
    UnavailableError,
    brief,
)
from foveal.mm.decoder_pool import DecoderPool
from foveal.protocol.outputs import Piece

_SILENCE = 600  # seconds without data, after which the server counts as lost
_ERRORS: dict[int, type[FovealError]] = {
    429: OverloadedError,
    **dict.fromkeys([502, 503, 504], UnavailableError),
    **dict.fromkeys([500, 408], EngineError),
}


class ServedAsker:
    def __init__(self, target: Target, decoders: DecoderPool) -> None:
        self._decoders = decoders
        self._client, self._model = connect(target), target.model

    async def name_model(self) -> str:
        listed = await first_model(self._client)  # this also finds a wrong address at once
        self._model = self._model or listed
        return self._model

    async def start(self) -> None:
        await self.name_model()

    async def ask(self, request: Request, watcher: Watcher) -> Answer:
        body = await asyncio.to_thread(map_pictures, request | {"model": self._model}, self._as_url)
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
            counts = usage["prompt_tokens"], usage["completion_tokens"]
            return Answer("".join(texts), reasons[-1], *counts)
        except httpx.HTTPStatusError as error:
            raise _refused(error.response) from None
        except httpx.ConnectError as error:
            raise UnavailableError(f"The server cannot be reached ({brief(error)}).") from None
        except (httpx.HTTPError, ValueError, LookupError) as error:
            raise EngineError(f"The server's answer broke off ({brief(error)}).") from None

    async def aclose(self) -> None:
        await self._client.aclose()

    def _as_url(self, picture: Picture) -> str:
        data = picture.file.data
        if picture.page:  # rendered here, or the whole document would be sent for each page
            image = Image.fromarray(self._decoders.decode(picture.file, picture.page))
            image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
            data = buffer.getvalue()
        return "data:image/png;base64," + base64.b64encode(data).decode()


def _refused(response: httpx.Response) -> FovealError:
    kind = _ERRORS.get(response.status_code, RequestError)
    try:
        error = response.json()["error"]
        message = error["message"].removeprefix(f"{error['param']}: ")
        return kind(message, param=error["param"], code=error["code"])
    except (ValueError, LookupError, TypeError):
        return kind(f"The server answered {refusal(response)}.")
