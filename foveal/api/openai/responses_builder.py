"""Builds a response from pieces. A whole one is what its stream's last event holds."""

import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

from foveal.api import sse
from foveal.api.openai.replies import logprob_json
from foveal.api.openai.responses_reply import (
    OutputFunctionCall,
    OutputMessage,
    OutputReasoning,
    OutputText,
    ReasoningText,
    ResponseState,
    ResponseUsage,
    Status,
)
from foveal.api.wire_format import Body, Events, Json, RequestContext
from foveal.errors import FovealError
from foveal.protocol.chat import Message, ToolCall
from foveal.protocol.openai.tools import decode_arguments
from foveal.protocol.outputs import FunctionCall, Logprob, Piece

Event = tuple[str, Body]  # its name after "response.", and its fields

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "repetition": "repetition"}
_STORED_PARAM = "previous_response_id"  # what a later request's errors call a stored message


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


@dataclass
class _Answer:
    id: str = field(default_factory=lambda: _new_id("msg"))
    status: Status = "in_progress"
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)

    def part(self) -> OutputText:
        logprobs = map(logprob_json, self.logprobs)
        return OutputText(type="output_text", text=self.text, annotations=[], logprobs=logprobs)

    def to_json(self) -> OutputMessage:
        return OutputMessage(
            id=self.id, type="message", role="assistant", content=[self.part()], status=self.status
        )

    def to_message(self) -> Message:
        return Message("assistant", (self.text,) if self.text else (), _STORED_PARAM)


@dataclass
class _Reasoning:
    id: str = field(default_factory=lambda: _new_id("rs"))
    status: Status = "in_progress"
    text: str = ""

    def part(self) -> ReasoningText:
        return ReasoningText(type="reasoning_text", text=self.text)

    def to_json(self) -> OutputReasoning:
        return OutputReasoning(
            id=self.id, type="reasoning", summary=[], content=[self.part()], status=self.status
        )

    def to_message(self) -> Message:
        return Message("assistant", (), _STORED_PARAM, extras={"reasoning_content": self.text})


@dataclass
class _Call:
    call: FunctionCall
    id: str = field(default_factory=lambda: _new_id("fc"))
    status: Status = "in_progress"

    def to_json(self) -> OutputFunctionCall:
        return OutputFunctionCall(
            id=self.id,
            type="function_call",
            call_id=self.call.id,
            name=self.call.name,
            arguments=self.call.arguments,
            status=self.status,
        )

    def to_message(self) -> Message:
        arguments = decode_arguments(self.call.arguments, f"{_STORED_PARAM}.arguments")
        call = ToolCall(self.call.id, self.call.name, arguments)
        return Message("assistant", (), _STORED_PARAM, tool_calls=(call,))


class ResponseBuilder:
    """Turns pieces into output items and events, and stores the conversation at the end.

    `conversation` is None for a response that is not stored. An event's logprobs are read from its
    item as they are written, so each event has to be written before the next is asked for.
    """

    def __init__(
        self, context: RequestContext, echo: Body, conversation: tuple[Message, ...] | None
    ) -> None:
        self._context = context
        self._echo = echo
        self._conversation = conversation
        self._items: list[_Answer | _Reasoning | _Call] = []
        self._open: _Answer | _Reasoning | None = None  # the item being written
        self._pending_logprobs: list[Logprob] = []  # of tokens whose text has not been sent yet
        self._state = ResponseState(
            id=_new_id("resp"),
            object="response",
            created_at=int(time.time()),
            model=context.model,
            status="in_progress",
            output=[],
            error=None,
            incomplete_details=None,
            usage=None,
            store=conversation is not None,
            truncation="disabled",
        )

    def whole(self, pieces: Iterable[Piece]) -> Body:
        for piece in pieces:
            for _ in self._add(piece):
                pass
        return self._response()

    async def events(self) -> Events:
        numbers = count()
        async for event in self._events():
            if event is None:
                yield sse.KEEP_ALIVE
                continue
            name, fields = event
            kind = f"response.{name}"
            data = {"type": kind, "sequence_number": next(numbers), **fields}
            for chunk in sse.event_chunks(data, kind):
                yield chunk

    async def _events(self) -> AsyncIterator[Event | None]:
        """Yields the stream's events, and None when a keep-alive comment is due."""
        yield "created", {"response": self._response()}
        yield "in_progress", {"response": self._response()}
        try:
            async for piece in sse.pieces_or_pauses(self._context):
                if piece is None:
                    yield None
                    continue
                for event in self._add(piece):
                    yield event
        except FovealError as error:
            self._state["status"] = "failed"
            self._state["error"] = {"code": "server_error", "message": str(error)}
            yield "failed", {"response": self._response()}
            raise

    def _response(self) -> Body:
        self._state["output"] = [item.to_json() for item in self._items]
        return {**self._state, **self._echo}

    def _add(self, piece: Piece) -> Iterator[Event]:
        self._pending_logprobs += piece.logprobs
        if piece.reasoning:
            yield from self._write(_Reasoning, piece.reasoning)
        if piece.text:
            yield from self._write(_Answer, piece.text)
        for call in piece.tool_calls:
            yield from self._call(call)
        if piece.finish_reason:
            yield from self._finish(piece.finish_reason)

    def _write(self, item_type: type[_Answer | _Reasoning], text: str) -> Iterator[Event]:
        item = self._open
        if item is None or not isinstance(item, item_type):
            item = item_type()
            yield from self._begin(item)
        item.text += text
        logprobs = self._pending_logprobs
        self._pending_logprobs = []
        delta = self._part_place() | {"delta": text}
        if isinstance(item, _Answer):
            item.logprobs += logprobs
            yield "output_text.delta", delta | {"logprobs": map(logprob_json, logprobs)}
        else:
            yield "reasoning_text.delta", delta

    def _begin(self, item: _Answer | _Reasoning) -> Iterator[Event]:
        yield from self._close("completed")
        self._open = item
        self._items.append(item)
        yield self._item_event("added", {**item.to_json(), "content": []})
        yield "content_part.added", self._part_place() | {"part": item.part()}

    def _close(self, status: Status) -> Iterator[Event]:
        item = self._open
        if item is None:
            return
        self._open = None
        text = self._part_place() | {"text": item.text}
        if isinstance(item, _Answer):
            yield "output_text.done", text | {"logprobs": item.part()["logprobs"]}
        else:
            yield "reasoning_text.done", text
        yield "content_part.done", self._part_place() | {"part": item.part()}
        item.status = status
        yield self._item_event("done", item.to_json())

    def _call(self, call: FunctionCall) -> Iterator[Event]:
        yield from self._close("completed")
        item = _Call(call)
        self._items.append(item)
        self._pending_logprobs = []
        yield self._item_event("added", {**item.to_json(), "arguments": ""})
        yield "function_call_arguments.delta", self._item_place() | {"delta": call.arguments}
        whole = {"name": call.name, "arguments": call.arguments}
        yield "function_call_arguments.done", self._item_place() | whole
        item.status = "completed"
        yield self._item_event("done", item.to_json())

    def _finish(self, finish_reason: str) -> Iterator[Event]:
        if not self._items:  # clients expect a message, if only an empty one
            yield from self._begin(_Answer())
        status: Status = "completed"
        if finish_reason in _INCOMPLETE_REASONS:
            status = "incomplete"
            self._state["incomplete_details"] = {"reason": _INCOMPLETE_REASONS[finish_reason]}
        yield from self._close(status)
        self._state["status"] = status
        self._state["usage"] = self._usage()
        if self._conversation is not None:
            self._store(self._conversation)
        yield status, {"response": self._response()}

    def _store(self, conversation: tuple[Message, ...]) -> None:
        store = self._context.store
        messages = {item.id: item.to_message() for item in self._items}
        store.put(self._state["id"], conversation + tuple(messages.values()))
        for item_id, message in messages.items():  # for an item_reference
            store.put(item_id, (message,))

    def _item_event(self, name: str, item: Body) -> Event:
        return f"output_item.{name}", {"output_index": len(self._items) - 1, "item": item}

    def _item_place(self) -> Json:
        return {"item_id": self._items[-1].id, "output_index": len(self._items) - 1}

    def _part_place(self) -> Json:
        return self._item_place() | {"content_index": 0}

    def _usage(self) -> ResponseUsage:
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
