"""Builds a response from pieces. A whole one is what its stream's last event holds."""

import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count

from foveal.api import sse
from foveal.api.json_writer import json_chunks
from foveal.api.openai.replies import logprob_json
from foveal.api.openai.responses_output import (
    AnswerItem,
    CallItem,
    ReasoningItem,
    new_id,
    open_call,
)
from foveal.api.openai.responses_reply import (
    ResponseState,
    Status,
    describe_usage,
)
from foveal.api.openai.responses_tools import ClientTool
from foveal.api.wire_format import Body, Events, Json, RequestContext
from foveal.errors import FovealError
from foveal.protocol.chat import Message
from foveal.protocol.outputs import CallDelta, Logprob, Piece

Event = tuple[str, Body]  # its name after "response.", and its fields

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "repetition": "repetition"}


class ResponseBuilder:
    """Turns pieces into output items and events, and stores the conversation at the end.

    `conversation` is None for a response that is not stored. An event's logprobs are read from its
    item as they are written, so each event has to be written before the next is asked for.
    """

    def __init__(
        self,
        context: RequestContext,
        echo: Body,
        tools: Mapping[str, ClientTool],
        conversation: tuple[Message, ...] | None,
    ) -> None:
        self._context = context
        self._echo = echo
        self._tools = tools
        self._conversation = conversation
        self._items: list[AnswerItem | ReasoningItem | CallItem] = []
        self._open: AnswerItem | ReasoningItem | None = None  # the item being written
        self._pending_logprobs: list[Logprob] = []  # of tokens whose text has not been sent yet
        self._state = ResponseState(
            id=new_id("resp"),
            object="response",
            created_at=int(time.time()),
            model=context.model,
            status="in_progress",
            output=[],
            error=None,
            incomplete_details=None,
            usage=None,
            store=conversation is not None,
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
            yield from self._write(ReasoningItem, piece.reasoning)
        for part in piece.in_order():
            if isinstance(part, str):
                yield from self._write(AnswerItem, part)
            else:
                yield from self._write_call(part)
        if piece.finish_reason:
            yield from self._finish(piece.finish_reason)

    def _write(self, item_type: type[AnswerItem | ReasoningItem], text: str) -> Iterator[Event]:
        item = self._open
        if item is None or not isinstance(item, item_type):
            item = item_type()
            yield from self._begin(item)
        item.text += text
        logprobs = self._pending_logprobs
        self._pending_logprobs = []
        delta = self._part_place() | {"delta": text}
        if isinstance(item, AnswerItem):
            item.logprobs += logprobs
            yield "output_text.delta", delta | {"logprobs": map(logprob_json, logprobs)}
        else:
            yield "reasoning_text.delta", delta

    def _begin(self, item: AnswerItem | ReasoningItem) -> Iterator[Event]:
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
        if isinstance(item, AnswerItem):
            yield "output_text.done", text | {"logprobs": item.part()["logprobs"]}
        else:
            yield "reasoning_text.done", text
        yield "content_part.done", self._part_place() | {"part": item.part()}
        item.status = status
        yield self._item_event("done", item.to_json())

    def _write_call(self, delta: CallDelta) -> Iterator[Event]:
        self._pending_logprobs = []
        if delta.is_first:
            yield from self._close("completed")
            self._items.append(open_call(delta, self._tools))
            yield self._item_event("added", self._items[-1].to_json())
        item = self._items[-1]
        assert isinstance(item, CallItem)
        text = item.write(delta)
        if text:
            yield f"{item.event}.delta", self._item_place() | {"delta": text}
        if delta.is_last:
            yield f"{item.event}.done", self._item_place() | item.done_fields()
            item.status = "completed"
            yield self._item_event("done", item.to_json())

    def _finish(self, finish_reason: str) -> Iterator[Event]:
        if not self._items:  # clients expect a message, if only an empty one
            yield from self._begin(AnswerItem())
        status: Status = "completed"
        if finish_reason in _INCOMPLETE_REASONS:
            status = "incomplete"
            self._state["incomplete_details"] = {"reason": _INCOMPLETE_REASONS[finish_reason]}
        yield from self._close(status)
        # A call that was cut gets no `done` event, on which some clients would run it.
        if self._items[-1].status == "in_progress":
            self._items[-1].status = "incomplete"
        self._state["status"] = status
        self._state["usage"] = describe_usage(self._context.handle.trace)
        if self._conversation is not None:
            self._store(self._conversation)
        yield status, {"response": self._response()}

    def _store(self, conversation: tuple[Message, ...]) -> None:
        messages = {item.id: item.to_message() for item in self._items}
        # Logprobs are hundreds of times the size of their text.
        items = [
            replace(one, logprobs=[]) if isinstance(one, AnswerItem) else one for one in self._items
        ]
        response = {**self._response(), "output": [item.to_json() for item in items]}
        text = "".join(json_chunks(response))
        self._context.store.put(self._state["id"], text, conversation, messages)

    def _item_event(self, name: str, item: Body) -> Event:
        return f"output_item.{name}", {"output_index": len(self._items) - 1, "item": item}

    def _item_place(self) -> Json:
        return {"item_id": self._items[-1].id, "output_index": len(self._items) - 1}

    def _part_place(self) -> Json:
        return self._item_place() | {"content_index": 0}
