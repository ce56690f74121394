"""Reads the fields that all of OpenAI's requests have. Known fields are honoured or refused.

Unknown fields are ignored.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foveal.errors import RequestError, quoted
from foveal.protocol.sampling import FIELD_NAMES, Sampling
from foveal.service.backend import Source
from foveal.utils import validation

# Other servers' fields that foveal refuses, each with the neutral values that it accepts.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "images": ([],),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "min_tokens": (0,),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "priority": (0,),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "repeat_penalty": (1,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "store": (False,),
    "system": ("",),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


@dataclass(frozen=True)
class CompletionRequest:
    source: Source
    sampling: Sampling
    stream: bool
    include_usage: bool


def check_model(name: object, served: str) -> None:
    if name is not None and (asked := validation.string(name, "model")) not in (served, ""):
        raise RequestError(
            f"{quoted(asked)} is not served here. Use {served!r}.",
            param="model",
            code="model_not_found",
        )


def accepted_fields(
    body: Mapping[str, Any], served_model: str, also_refused: Mapping[str, tuple[Any, ...]]
) -> dict[str, Any]:
    given = validation.present(body, "request")
    check_model(given.get("model"), served_model)
    for name, neutral_values in {**UNSUPPORTED, **also_refused}.items():
        if name in given and given[name] not in neutral_values:
            raise RequestError(
                "is not supported. Leave it out.", param=name, code="unsupported_parameter"
            )
    return given


def with_sampling(source: Source, given: Mapping[str, Any]) -> CompletionRequest:
    sampling = {name: given[name] for name in FIELD_NAMES if name in given}
    if (name := "max_completion_tokens") in given:
        sampling["max_tokens"] = validation.integer(given[name], name, 1)
    options = validation.mapping(given.get("stream_options", {}), "stream_options")
    usage = options.get("include_usage")
    return CompletionRequest(
        source,
        Sampling(**sampling),
        stream=validation.boolean(given.get("stream", False), "stream"),
        include_usage=usage is not None
        and validation.boolean(usage, "stream_options.include_usage"),
    )
