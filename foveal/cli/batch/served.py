"""Asks a running server."""

import asyncio
import base64
import io
from typing import Any

import httpx
from PIL import Image

from foveal.cli.batch.question import Answer, Question, Watcher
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
from foveal.protocol.chat import MediaFile
from foveal.protocol.outputs import Piece

_SILENCE = 600  # seconds without data, after which the server counts as lost
_ERRORS: dict[int, type[FovealError]] = {
    429: OverloadedError,
    **dict.fromkeys([502, 503, 504], UnavailableError),
    **dict.fromkeys([500, 408], EngineError),
}


class ServedAsker:
    def __init__(self, target: Target, question: Question, decoders: DecoderPool) -> None:
        self._question, self._decoders = question, decoders
        self._client, self._model = connect(target), target.model

    async def name_model(self) -> str:
        listed = await first_model(self._client)  # this also finds a wrong address at once
        self._model = self._model or listed
        return self._model

    async def ask(self, file: MediaFile, page: int | None, watcher: Watcher) -> Answer:
        body = await asyncio.to_thread(self._body, file, page)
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

    def _body(self, file: MediaFile, page: int | None) -> dict[str, Any]:
        data = file.data
        if page:  # rendered here, or the whole document would be sent for each page
            image = Image.fromarray(self._decoders.decode(file, page))
            image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
            data = buffer.getvalue()
        url = "data:image/png;base64," + base64.b64encode(data).decode()
        return self._question.as_request(url) | {"model": self._model}


def _refused(response: httpx.Response) -> FovealError:
    kind = _ERRORS.get(response.status_code, RequestError)
    try:
        error = response.json()["error"]
        message = error["message"].removeprefix(f"{error['param']}: ")
        return kind(message, param=error["param"], code=error["code"])
    except (ValueError, LookupError, TypeError):
        return kind(f"The server answered {refusal(response)}.")
