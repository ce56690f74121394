"""POST /v1/responses: formats the reply. A whole one is what its stream's last event holds."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace

from foveal.api import sse
from foveal.api.json_writer import LazyList, RawJson, to_json
from foveal.api.openai.replies import logprob_json
from foveal.api.openai.requests import CompletionRequest
from foveal.api.openai.responses_request import read_request, referenced_keys, resolve
from foveal.api.wire_format import Events, Json, RequestContext
from foveal.errors import FovealError
from foveal.protocol.chat import Chat, Message
from foveal.protocol.openai.messages import read_past_call
from foveal.protocol.outputs import FunctionCall, Logprob, Piece

Event = tuple[str, Json]

_CUT_SHORT = {"length": "max_output_tokens", "repetition": "repetition"}
# The request's fields that a response repeats, with their defaults.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


def read_with_echo(body: Json) -> tuple[CompletionRequest, Json]:
    """Returns the request, and those of its fields that the response repeats."""
    request = read_request(body)
    echo = {
        name: usual if body.get(name) is None else body[name] for name, usual in _ECHOED.items()
    }
    echo = {name: RawJson(to_json(value)) for name, value in echo.items()}
    return request, echo | {"store": body.get("store") is not False}


async def respond(context: RequestContext, parsed: tuple[CompletionRequest, Json]) -> Json | Events:
    (request, echo), store = parsed, context.store
    assert isinstance(request.source, Chat)
    stored = await store.find(referenced_keys(request.source.messages), context.handle.charge)
    messages = await asyncio.to_thread(resolve, request.source.messages, stored)
    # Instructions are not carried over to the next response.
    kept = tuple(message for message in messages if message.param != "instructions")
    is_stored = echo["store"] and await asyncio.to_thread(store.has_room_for, kept)
    builder = ResponseBuilder(context, echo | {"store": is_stored}, kept)
    chat = replace(request.source, messages=messages)
    if request.stream:
        await context.handle.start(chat, request.sampling)
        return builder.events()
    pieces = await context.handle.generate(chat, request.sampling)
    return await asyncio.to_thread(builder.whole, pieces)


def _as_message(item: Json) -> Message:
    """Returns an output item as a later request would send it back."""
    param = "previous_response_id"
    if item["type"] == "function_call":
        return Message("assistant", (), param, (read_past_call(item["call_id"], item, param),))
    text = item["content"][0]["text"]
    if item["type"] == "reasoning":
        return Message("assistant", (), param, extras={"reasoning_content": text})
    return Message("assistant", (text,) if text else (), param)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class ResponseBuilder:
    """Builds a response from pieces. Its events share its state, so each is serialised at once."""

    def __init__(
        self, context: RequestContext, echo: Json, conversation: tuple[Message, ...]
    ) -> None:
        self._context, self._conversation = context, conversation
        self._output: list[Json] = []
        self._open: Json | None = None  # the message or reasoning item being written
        self._logprobs: list[Logprob] = []  # of tokens whose text has not been sent yet
        self._json: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **echo,
            "truncation": "disabled",
        }

    def whole(self, pieces: Iterable[Piece]) -> Json:
        for piece in pieces:
            for _ in self._add(piece):
                pass
        return self._json

    async def events(self) -> Events:
        numbers = itertools.count()

        def write(name: str, fields: Json) -> Iterator[str]:
            kind = f"response.{name}"
            return sse.event_chunks({"type": kind, "sequence_number": next(numbers)} | fields, kind)

        async for event in self._events():
            for chunk in write(*event) if event else [sse.KEEP_ALIVE]:
                yield chunk

    async def _events(self) -> AsyncIterator[Event | None]:
        """Yields None when a keep-alive comment is due."""
        for name in ("created", "in_progress"):
            yield name, {"response": self._json}
        try:
            async for piece in sse.pieces_or_pauses(self._context):
                for event in self._add(piece) if piece else [None]:
                    yield event
        except FovealError as error:
            cause = {"code": "server_error", "message": str(error)}
            yield "failed", {"response": self._json | {"status": "failed", "error": cause}}
            raise

    def _add(self, piece: Piece) -> Iterator[Event]:
        self._logprobs += piece.logprobs
        if piece.reasoning:
            yield from self._write("reasoning", piece.reasoning)
        if piece.text:
            yield from self._write("message", piece.text)
        for call in piece.tool_calls:
            yield from self._call(call)
        if not piece.finish_reason:
            return
        if not self._output:  # clients expect a message, if only an empty one
            yield from self._begin("message")
        status = "incomplete" if piece.finish_reason in _CUT_SHORT else "completed"
        yield from self._close(status)
        self._json |= {"status": status, "usage": self._usage()}
        if status == "incomplete":
            self._json["incomplete_details"] = {"reason": _CUT_SHORT[piece.finish_reason]}
        if self._json["store"]:
            self._store()
        yield status, {"response": self._json}

    def _store(self) -> None:
        said = {item["id"]: _as_message(item) for item in self._output}
        self._context.store.put(self._json["id"], (*self._conversation, *said.values()))
        for key, message in said.items():  # for an item_reference
            self._context.store.put(key, (message,))

    def _write(self, kind: str, text: str) -> Iterator[Event]:
        if not self._open or self._open["type"] != kind:
            yield from self._begin(kind)
        part, logprobs, self._logprobs = self._output[-1]["content"][0], self._logprobs, []
        part["text"] += text
        delta = self._place(content_index=0) | {"delta": text}
        if kind == "message":
            part["logprobs"].items.extend(logprobs)
            delta["logprobs"] = LazyList(logprob_json, logprobs)
        yield f"{part['type']}.delta", delta

    def _begin(self, kind: str) -> Iterator[Event]:
        yield from self._close("completed")
        item: Json = {"id": _new_id("rs"), "summary": []}
        part: Json = {"type": "reasoning_text", "text": ""}
        if kind == "message":
            item = {"id": _new_id("msg"), "role": "assistant"}
            part = {"type": "output_text", "text": "", "annotations": []}
            part["logprobs"] = LazyList(logprob_json, [])
        self._open = item | {"type": kind, "content": []}
        yield self._append(self._open)
        self._open["content"].append(part)
        yield "content_part.added", self._place(content_index=0) | {"part": part}

    def _close(self, status: str) -> Iterator[Event]:
        if not self._open:
            return
        (part,), self._open = self._open["content"], None
        said = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield f"{part['type']}.done", self._place(content_index=0) | said
        yield "content_part.done", self._place(content_index=0) | {"part": part}
        yield self._finish(status)

    def _call(self, call: FunctionCall) -> Iterator[Event]:
        yield from self._close("completed")
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        item["arguments"] = ""
        yield self._append(item)
        item["arguments"], self._logprobs = call.arguments, []
        yield "function_call_arguments.delta", self._place() | {"delta": call.arguments}
        done = {"name": call.name, "arguments": call.arguments}
        yield "function_call_arguments.done", self._place() | done
        yield self._finish("completed")

    def _append(self, item: Json) -> Event:
        item["status"] = "in_progress"
        self._output.append(item)
        return "output_item.added", {"output_index": len(self._output) - 1, "item": item}

    def _finish(self, status: str) -> Event:
        self._output[-1]["status"] = status
        return "output_item.done", {"output_index": len(self._output) - 1, "item": self._output[-1]}

    def _place(self, **more: int) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1} | more

    def _usage(self) -> Json:
        trace = self._context.handle.trace
        return {
            "input_tokens": trace.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": trace.cached_tokens,
                "cache_write_tokens": trace.prompt_tokens - trace.cached_tokens,
                "image_tokens": trace.image_tokens,
            },
            "output_tokens": trace.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": trace.reasoning_tokens},
            "total_tokens": trace.prompt_tokens + trace.completion_tokens,
        }
