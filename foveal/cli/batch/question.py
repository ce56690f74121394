"""The question that describe-image or convert asks about each item."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from foveal.cli.batch.loader import MediaLoader
from foveal.cli.client.base import Answer, Client, Request, explained, user_message
from foveal.cli.client.http import Json
from foveal.config.settings import DESCRIPTION_PROMPT
from foveal.errors import ConfigError, EngineError, FovealError
from foveal.mm.formats import is_video
from foveal.protocol.chat import Detail, DocumentPage, MediaFile

# These keep a small model's description from going round in circles. Another prompt may want
# repetition, as in reading a table. docs/performance.md has the measurements.
DESCRIPTION_SAMPLING = {
    "no_repeat_ngram_size": 5,
    "no_repeat_window": 512,
    "frequency_penalty": 0.3,
    "stop": [".\n\n", '."\n\n'],  # the end of the one paragraph that was asked for
    "include_stop_str_in_output": True,
}
# These errors would recur for every item, so they stop the run.
_FATAL_CODES = {
    "chat_template_error",
    "engine_failed",
    "images_not_supported",
    "invalid_api_key",
    "invalid_grammar",
    "invalid_value",
    "model_not_found",
    "not_found",
}


@dataclass(frozen=True)
class Question:
    prompt: str
    detail: Detail
    max_tokens: int
    max_image_tokens: int | None = None
    schema: Json | None = None
    system: str | None = None
    sampling: Json = field(default_factory=dict)  # further fields of the request
    choices: tuple[str, ...] = ()  # to pick one of, in place of writing an answer

    async def ask(
        self, client: Client, loader: MediaLoader, file: MediaFile, page: int | None
    ) -> Answer:
        """Asks about one item. Only a RequestError or an EngineError concerns that item alone."""
        try:
            if page and client.takes_pages and not self.choices:
                image: MediaFile = DocumentPage(file.data, file.digest, page)
            else:
                image = await loader.render(file, page)
            if self.choices:
                return await client.decide(self.as_decision([image]))
            return await client.chat(self.as_request([image]))
        except FovealError as error:
            if error.code in _FATAL_CODES:
                raise ConfigError(explained(error)) from None
            if error.code == "out_of_memory":  # the item may be too large
                raise EngineError(str(error)) from None
            raise

    def as_request(self, files: Iterable[MediaFile]) -> Request:
        system = [{"role": "system", "content": self.system}] if self.system else []
        request: Request = {"messages": [*system, user_message(files, self.prompt, self.detail)]}
        if self.max_image_tokens:
            request["max_image_tokens"] = self.max_image_tokens
        if self.schema is not None:
            json_schema = {"name": "answer", "schema": self.schema}
            request["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        elif self.prompt == DESCRIPTION_PROMPT:
            request |= DESCRIPTION_SAMPLING
            request["include_stop_str_in_output"] = "stop" not in self.sampling
        return request | self.sampling | {"max_tokens": self.max_tokens}

    def as_decision(self, files: Iterable[MediaFile]) -> Request:
        system = [{"role": "system", "content": self.system}] if self.system else []
        parts = []
        for file in files:
            kind = "video" if is_video(file.data) else "image"
            parts.append({"type": f"input_{kind}", f"{kind}_url": file, "detail": self.detail})
        choices = [{"value": choice} for choice in self.choices]
        return {
            "input": [*system, {"role": "user", "content": parts}],
            "questions": [{"type": "choice", "instructions": self.prompt, "choices": choices}],
            "max_image_tokens": self.max_image_tokens,
        }

    def limit_of(self, cut: Answer) -> str:
        """Returns the flag whose limit cut an answer off."""
        return "--max-tokens" if cut.completion_tokens == self.max_tokens else "--max-model-len"
