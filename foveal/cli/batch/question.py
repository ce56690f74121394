"""The question that describe-image asks about each item."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from foveal.cli.batch.asker import Answer, Picture, Request, user_message
from foveal.config.settings import DESCRIPTION_PROMPT
from foveal.protocol.chat import Detail

# These keep a small model's description from going round in circles. Another prompt may want
# repetition, as in reading a table. docs/performance.md has the measurements.
DESCRIPTION_SAMPLING = {
    "no_repeat_ngram_size": 5,
    "no_repeat_window": 512,
    "frequency_penalty": 0.3,
    "stop": [".\n\n", '."\n\n'],  # the end of the one paragraph that was asked for
    "include_stop_str_in_output": True,
}


@dataclass(frozen=True)
class Question:
    prompt: str
    detail: Detail
    max_tokens: int
    max_image_tokens: int | None = None
    schema: dict[str, Any] | None = None
    system: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)

    def as_asked(self, model: str) -> dict[str, Any]:
        """Returns the options that must match for a results file to be resumed.

        `max_tokens` is not among them, because a truncated answer is marked as such.
        """
        schema = self.schema and hashlib.sha256(json.dumps(self.schema).encode()).hexdigest()[:16]
        asked = {"model": model, "prompt": self.prompt, "detail": self.detail}
        more = {"max_image_tokens": self.max_image_tokens, "schema": schema, "system": self.system}
        return asked | {name: value for name, value in more.items() if value} | self.sampling

    def as_request(self, pictures: Iterable[Picture]) -> Request:
        system = [{"role": "system", "content": self.system}] if self.system else []
        request: Request = {"messages": [*system, user_message(pictures, self.prompt, self.detail)]}
        if self.max_image_tokens:
            request["max_image_tokens"] = self.max_image_tokens
        if self.schema is not None:
            stated = {"name": "answer", "schema": self.schema}
            request["response_format"] = {"type": "json_schema", "json_schema": stated}
        elif self.prompt == DESCRIPTION_PROMPT:
            request |= DESCRIPTION_SAMPLING
            request["include_stop_str_in_output"] = "stop" not in self.sampling
        return request | self.sampling | {"max_tokens": self.max_tokens}

    def limit_of(self, cut: Answer) -> str:
        return "--max-tokens" if cut.completion_tokens == self.max_tokens else "--max-model-len"
