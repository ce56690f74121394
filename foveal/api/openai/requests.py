"""The fields that all of OpenAI's requests have. Known fields are honoured or refused."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_type_hints

from pydantic import Field, SkipValidation, create_model
from typing_extensions import TypedDict

from foveal.protocol.request_model import (
    Fields,
    MaxTokens,
    RequestModel,
    Unsupported,
    sampling_field,
)
from foveal.protocol.sampling import FIELD_NAMES, Sampling
from foveal.service.backend import Source
from foveal.utils import validation

# Other servers' fields that foveal refuses, each with the neutral values that it accepts.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "ec_transfer_params": ({},),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_whitespace_pattern": (),
    "images": ([],),
    "json_schema": (),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "mm_payload": ("tensors",),
    "modalities": (["text"],),
    "moderation": (),
    "priority": (0,),
    "prompt_logprobs": (),
    "repeat_penalty": (1,),
    "return_mm_kwargs": (True,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "routed_experts_prompt_start": (0,),
    "stream_interval": (1,),
    "structural_tag": (),
    "system": ("",),
    "truncate_prompt_tokens": (),
    "truncation_side": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "watermarking": (False,),
    "web_search_options": (),
}


@dataclass(frozen=True)
class ParsedRequest:
    """What a request's body comes to, in the neutral types."""

    source: Source
    sampling: Sampling
    stream: bool
    usage: Literal["never", "last", "always"]  # which of a stream's chunks have it
    request_id: str | None


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    def usage(self) -> Literal["never", "last", "always"]:
        if self.continuous_usage_stats:
            return "always"
        return "last" if self.include_usage else "never"


class VllmXargs(RequestModel):
    """The arguments of DeepSeek-OCR's logits processor, which are three of the sampling fields."""

    ngram_size: SkipValidation[int | None] = sampling_field("no_repeat_ngram_size")
    window_size: SkipValidation[int] = 100
    whitelist_token_ids: SkipValidation[Sequence[int]] = sampling_field("no_repeat_exempt_ids")

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        unknown = [name for name in fields if name not in cls.model_fields]
        if unknown:
            raise validation.unknown_name(unknown[0], ", ".join(cls.model_fields), "")

    def sampling_values(self) -> Fields:
        if not self.model_fields_set:
            return {}
        return {
            "no_repeat_ngram_size": self.ngram_size,
            "no_repeat_window": self.window_size,
            "no_repeat_exempt_ids": self.whitelist_token_ids,
        }


class PredictedText(TypedDict):
    text: str


class Prediction(TypedDict):
    type: Literal["content"]
    content: str | list[PredictedText]


class RepetitionDetection(TypedDict, total=False):
    min_pattern_size: int
    max_pattern_size: int
    min_count: int


def _sampling_model() -> type[RequestModel]:
    """Returns a model with each of `Sampling`'s fields, whose values `Sampling` will check."""
    # Where JSON has another form than Python.
    json_types = {
        "logit_bias": dict[str, float],
        "prediction": str | Prediction,
        "repetition_detection": RepetitionDetection,
    }
    fields: dict[str, Any] = {
        name: (SkipValidation[json_type], sampling_field(name))  # type: ignore[misc, valid-type]
        for name, json_type in (get_type_hints(Sampling) | json_types).items()
    }
    return create_model("SamplingFields", __base__=RequestModel, **fields)


if TYPE_CHECKING:  # mypy cannot follow a base class that is made at run time
    SamplingFields = RequestModel
else:
    SamplingFields = _sampling_model()


class OpenAIRequest(SamplingFields):
    unsupported: ClassVar[Unsupported] = UNSUPPORTED

    model: str | None = None
    max_completion_tokens: MaxTokens | None = None
    vllm_xargs: VllmXargs = Field(default_factory=VllmXargs)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    request_id: str = ""
    store: bool | None = None
    spaces_between_special_tokens: bool | None = None  # no space is ever put between them

    def sampling_values(self) -> Fields:
        """Returns the arguments for `Sampling`. A route may change some."""
        values = self.vllm_xargs.sampling_values()
        values |= {
            name: getattr(self, name) for name in FIELD_NAMES if name in self.model_fields_set
        }
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        return values

    def to_parsed(self, source: Source) -> ParsedRequest:
        return ParsedRequest(
            source=source,
            sampling=Sampling(**self.sampling_values()),
            stream=self.stream,
            usage=self.stream_options.usage(),
            request_id=self.request_id[:256] or None,
        )
