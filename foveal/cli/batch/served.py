"""Asks a running server."""

import asyncio
import base64
import io
import json
from typing import Any

import httpx
from PIL import Image

from foveal.cli.batch.question import Answer, Question, Watcher
from foveal.cli.client import Target, connect, error_message, first_model, refusal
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

_SILENCE = 600  # seconds, after which a server is taken for lost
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
        listed = await first_model(self._client)  # a wrong address is found out at once
        self._model = self._model or listed
        return self._model

    async def ask(self, data: bytes, page: int | None, watcher: Watcher) -> Answer:
        body = await asyncio.to_thread(self._body, data, page)
        try:
            async with self._client.stream(
                "POST", "chat/completions", json=body, timeout=_SILENCE
            ) as response:
                if not response.is_success:
                    await response.aread()
                    raise _refused(response)
                return await _read(response, watcher)
        except httpx.ConnectError as error:
            raise UnavailableError(f"The server cannot be reached ({brief(error)}).") from None
        except (httpx.HTTPError, ValueError, LookupError) as error:
            raise EngineError(f"The server's answer broke off ({brief(error)}).") from None

    async def aclose(self) -> None:
        await self._client.aclose()

    def _body(self, data: bytes, page: int | None) -> dict[str, Any]:
        if page:  # drawn here, or the whole document would be sent for each page
            picture = Image.fromarray(self._decoders.decode(data, page))
            picture.save(buffer := io.BytesIO(), "PNG", compress_level=1)
            data = buffer.getvalue()
        url = "data:image/png;base64," + base64.b64encode(data).decode()
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        return self._question.as_request(url) | streamed | {"model": self._model}


async def _read(response: httpx.Response, watcher: Watcher) -> Answer:
    text, reason, usage = "", None, dict[str, int]()
    async for line in response.aiter_lines():
        if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
            continue
        event = json.loads(data)
        if event.get("error"):
            raise EngineError(error_message(event))
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            delta, reason = choice["delta"], choice.get("finish_reason") or reason
            said, thought = (delta.get(name) or "" for name in ("content", "reasoning_content"))
            text += said
            watcher.on_piece(Piece(0, said, reasoning=thought))
    if not reason:
        raise EngineError("The server's answer ended with no finish reason.")
    return Answer(text, reason, usage["prompt_tokens"], usage["completion_tokens"])


def _refused(response: httpx.Response) -> FovealError:
    kind = _ERRORS.get(response.status_code, RequestError)
    try:
        error = response.json()["error"]
        message = error["message"].removeprefix(f"{error['param']}: ")
        return kind(message, param=error["param"], code=error["code"])
    except (ValueError, LookupError, TypeError):
        return kind(f"The server answered {refusal(response)}.")
