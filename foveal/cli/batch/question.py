"""The question that a run asks, its answers, and the interface of whatever answers it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from foveal.protocol.chat import Detail, MediaFile
from foveal.protocol.outputs import Piece


@dataclass(frozen=True)
class Question:
    prompt: str
    detail: Detail
    max_tokens: int
    max_image_tokens: int | None = None
    schema: dict[str, Any] | None = None

    def as_asked(self, model: str) -> dict[str, Any]:
        """Returns the options that must match for a results file to be resumed.

        `max_tokens` is not among them, because a truncated answer is marked as such.
        """
        schema = self.schema and hashlib.sha256(json.dumps(self.schema).encode()).hexdigest()[:16]
        asked = {"model": model, "prompt": self.prompt, "detail": self.detail}
        more = {"max_image_tokens": self.max_image_tokens, "schema": schema}
        return asked | {name: value for name, value in more.items() if value}

    def as_request(self, image: object) -> dict[str, Any]:
        image_part = {"type": "image_url", "image_url": {"url": image, "detail": self.detail}}
        content = [image_part, {"type": "text", "text": self.prompt}]
        request: dict[str, Any] = {"messages": [{"role": "user", "content": content}]}
        if self.max_image_tokens:
            request["max_image_tokens"] = self.max_image_tokens
        if self.schema is not None:
            stated = {"name": "answer", "schema": self.schema}
            request["response_format"] = {"type": "json_schema", "json_schema": stated}
        return request | {"max_tokens": self.max_tokens}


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

    async def ask(self, file: MediaFile, page: int | None, watcher: Watcher) -> Answer:
        """Asks about an image, or about that page of a document."""

    async def aclose(self) -> None: ...
