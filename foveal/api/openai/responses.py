"""A reply of the Responses API. The whole one is what its stream's last event holds."""

import itertools
import json
import time
import uuid
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any

from foveal.api.openai.errors import to_json
from foveal.api.openai.replies import KEEP_ALIVE, Json, logprob_json, pieces_or_pauses
from foveal.errors import FovealError
from foveal.protocol.outputs import FunctionCall, Piece
from foveal.service.job import Job

Event = tuple[str, Json]

# The request's fields that a response repeats, and what it says of those left out.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _written(name: str, number: int, fields: Json) -> str:
    event = {"type": f"response.{name}", "sequence_number": number} | fields
    return f"event: response.{name}\ndata: {to_json(event)}\n\n"


def _failure(response: Json, error: FovealError) -> Json:
    cause = {"code": "server_error", "message": str(error)}
    return {"response": response | {"status": "failed", "error": cause}}


async def ending_in_failure(events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    """Relays a stream, and adds its `response.failed` if the writer was lost before it could."""
    first, last, count = "", "", 0
    try:
        async for last in events:
            first, count = first or last, count + f"\n{last}".count("\nevent: ")
            yield last
    except FovealError as error:
        if first and not last.startswith("event: response.failed"):
            created = json.loads(first.partition("data: ")[2])["response"]
            yield _written("failed", count, _failure(created, error))
        raise


class Response:
    """Grows a piece at a time. An event has to be written out before the next is asked for."""

    def __init__(self, job: Job, body: Mapping[str, Any], model: str) -> None:
        self._job = job
        self._output: list[Json] = []
        self._open: Json | None = None  # the message or the thinking that is being written
        self._logprobs: list[Json] = []  # of tokens whose text has not been sent yet
        self._json: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(["error", "incomplete_details", "previous_response_id", "usage"]),
            **{
                name: usual if body.get(name) is None else body[name]
                for name, usual in _ECHOED.items()
            },
            "store": False,
            "truncation": "disabled",
        }

    async def whole(self) -> Json:
        while piece := await self._job.next_piece():
            for _ in self._add(piece):
                pass
        return self._json

    async def events(self, keep_alive: float) -> AsyncGenerator[str, None]:
        numbers = itertools.count()

        def written(name: str, fields: Json) -> str:
            return _written(name, next(numbers), fields)

        for name in ("created", "in_progress"):
            yield written(name, {"response": self._json})
        try:
            async for piece in pieces_or_pauses(self._job, keep_alive):
                yield "".join(written(*e) for e in self._add(piece)) if piece else KEEP_ALIVE
        except FovealError as error:
            yield written("failed", _failure(self._json, error))
            raise

    def _add(self, piece: Piece) -> Iterator[Event]:
        self._logprobs += map(logprob_json, piece.logprobs)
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
        status = "incomplete" if piece.finish_reason == "length" else "completed"
        yield from self._close(status)
        self._json |= {"status": status, "usage": self._usage()}
        if status == "incomplete":
            self._json["incomplete_details"] = {"reason": "max_output_tokens"}
        yield status, {"response": self._json}

    def _write(self, kind: str, text: str) -> Iterator[Event]:
        if not self._open or self._open["type"] != kind:
            yield from self._begin(kind)
        part, logprobs, self._logprobs = self._output[-1]["content"][0], self._logprobs, []
        part["text"] += text
        delta = self._place(content_index=0) | {"delta": text}
        if kind == "message":
            part["logprobs"] += logprobs
            delta["logprobs"] = logprobs
        yield f"{part['type']}.delta", delta

    def _begin(self, kind: str) -> Iterator[Event]:
        yield from self._close("completed")
        item: Json = {"id": _new_id("rs"), "summary": []}
        part: Json = {"type": "reasoning_text", "text": ""}
        if kind == "message":
            item = {"id": _new_id("msg"), "role": "assistant"}
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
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
        trace = self._job.trace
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
