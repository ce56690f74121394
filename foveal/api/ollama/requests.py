"""The fields that Ollama's requests share. Known fields are honoured or refused."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, cast

from pydantic import Field, SkipValidation

from foveal.errors import RequestError
from foveal.protocol.chat import Chat, ImagePart, Part
from foveal.protocol.constraint import Constraint, read_schema
from foveal.protocol.openai.messages import PromptOptions
from foveal.protocol.reasoning import Effort
from foveal.protocol.request_model import (
    Checked,
    Fields,
    Items,
    RequestModel,
    Unsupported,
    sampling_field,
    with_params,
)
from foveal.protocol.sampling import Sampling
from foveal.service.backend import Source
from foveal.utils import validation

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(rf"(\d+\.?\d*|\.\d+)({'|'.join(_UNIT_SECONDS)})", re.ASCII)
_MAX_DURATION_CHARS = 40
_LONGEST_SECONDS = 10**9  # beyond which a duration is for ever
_WHOLE_CONTEXT = -1  # as repeat_last_n


USE_NUM_PREDICT = {"max_tokens": "Put num_predict in options"}


def _read_duration(value: object, param: str) -> float:
    """Reads seconds, or a duration such as "1h30m". A negative one is for ever."""
    seconds: float
    if not isinstance(value, str):
        seconds = validation.number(value, param, -1e30, 1e30)
    elif len(value) <= _MAX_DURATION_CHARS and re.fullmatch(r"-?\d+", value, re.ASCII):
        seconds = int(value)
    elif len(value) <= _MAX_DURATION_CHARS and re.fullmatch(
        rf"-?(?:{_DURATION_PART.pattern})+", value, re.ASCII
    ):
        parts = _DURATION_PART.findall(value)
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
        if value.startswith("-"):
            seconds = -seconds
    else:
        raise RequestError(
            'must be seconds, or a duration such as "5m".', param=param, code="invalid_value"
        )
    return seconds if 0 <= seconds < _LONGEST_SECONDS else math.inf


def _read_format(value: object, param: str) -> Constraint | None:
    if isinstance(value, str):
        if value not in ("json", ""):
            raise RequestError('must be "json" or a schema.', param=param, code="invalid_value")
        return Constraint("json", {"type": "object"}, "format") if value else None
    return replace(read_schema(value, param), param="format")


def _read_think(value: object, param: str) -> Effort:
    if isinstance(value, bool):
        return "medium" if value else "none"
    return cast(Effort, validation.choice(value, ("low", "medium", "high", "max"), param))


def refuse_misplaced(fields: Fields, remedies: Mapping[str, str]) -> None:
    """Refuses a field of another route or API, whose content would be lost without a word."""
    misplaced = [name for name in remedies if fields.get(name)]
    if misplaced:
        raise validation.not_supported(misplaced[0], remedies[misplaced[0]])


class Options(RequestModel):
    """The sampling options. The others, such as num_ctx and num_gpu, tune Ollama's own memory."""

    unsupported: ClassVar[Unsupported] = {"mirostat": (0,), "tfs_z": (1,), "typical_p": (1,)}

    num_predict: Annotated[int, Checked(validation.Integer(-2))] = -1
    temperature: SkipValidation[float | None] = sampling_field("temperature")
    top_k: SkipValidation[int | None] = sampling_field("top_k")
    top_p: SkipValidation[float | None] = sampling_field("top_p")
    min_p: SkipValidation[float | None] = sampling_field("min_p")
    seed: SkipValidation[int | None] = sampling_field("seed")
    stop: SkipValidation[str | list[str]] = sampling_field("stop")
    presence_penalty: SkipValidation[float | None] = sampling_field("presence_penalty")
    frequency_penalty: SkipValidation[float | None] = sampling_field("frequency_penalty")
    repeat_penalty: Annotated[float, Checked(validation.Number(0.01, 100))] | None = None
    repeat_last_n: Annotated[int, Checked(validation.Integer(-1))] = _WHOLE_CONTEXT

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        if "max_tokens" in fields:  # OpenAI's name
            fields.setdefault("num_predict", fields["max_tokens"])

    def to_sampling(self) -> Sampling:
        has_window = self.repeat_last_n not in (0, _WHOLE_CONTEXT)
        if has_window and self.repeat_penalty not in (None, 1):
            raise RequestError(
                "must be -1 or 0, since repeat_penalty counts the whole prompt and answer.",
                param="options.repeat_last_n",
                code="unsupported_parameter",
            )
        try:
            return Sampling(
                max_tokens=self.num_predict if self.num_predict > 0 else None,
                temperature=self.temperature,
                top_k=self.top_k,
                top_p=self.top_p,
                min_p=self.min_p,
                seed=self.seed,
                stop=self.stop,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                repetition_penalty=self.repeat_penalty if self.repeat_last_n else 1,
            )
        except RequestError as error:
            raise RequestError(
                error.reason, param=f"options.{error.param}", code=error.code
            ) from None


class OllamaRequest(RequestModel):
    model: str | None = None
    keep_alive: Annotated[float, Checked(_read_duration, json_type=float | str)] | None = None


@dataclass(frozen=True)
class ParsedRequest:
    """What a chat's or a prompt's body comes to, in the neutral types."""

    source: Source | None  # None only loads or unloads the model
    sampling: Sampling
    stream: bool
    keep_alive: float | None
    must_think: bool


class GenerationRequest(OllamaRequest, PromptOptions):
    """The fields of both /api/chat and /api/generate."""

    stream: bool = True
    format: Annotated[
        Constraint | None, Checked(_read_format, json_type=Literal["json", ""] | dict[str, object])
    ] = None
    think: Annotated[Effort, Checked(_read_think, json_type=bool | str)] | None = None
    logprobs: bool = False
    top_logprobs: SkipValidation[int] = sampling_field("top_logprobs")
    options: Options = Field(default_factory=Options)

    def finish_chat(self, chat: Chat) -> Chat:
        chat = replace(self.with_options(chat), constraint=self.format)
        return replace(chat, reasoning_effort=self.think or chat.reasoning_effort)

    def to_parsed(self, source: Source | None) -> ParsedRequest:
        sampling = self.options.to_sampling()
        return ParsedRequest(
            source=source,
            sampling=replace(sampling, logprobs=self.logprobs, top_logprobs=self.top_logprobs),
            stream=self.stream,
            keep_alive=self.keep_alive,
            must_think=self.think not in (None, "none"),
        )


def to_parts(images: Items[str], text: str, param: str) -> tuple[Part, ...]:
    """Returns a message's parts. As in Ollama, its images come before its text."""
    parts: list[Part] = [ImagePart(data, param=place) for data, place in with_params(images, param)]
    if text:
        parts.append(text)
    return tuple(parts)
