"""A chat completion request. Unknown fields pass; known ones are honoured or refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foveal import fields
from foveal.chat import Chat, read_chat
from foveal.errors import RequestError, quoted
from foveal.sampling import FIELD_NAMES, Sampling

# Other servers' fields that foveal lacks, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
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
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "min_tokens": (0,),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "prediction": (),
    "priority": (0,),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "repeat_penalty": (1,),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "store": (False,),
    "structured_outputs": ({},),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


@dataclass(frozen=True)
class ChatRequest:
    chat: Chat
    sampling: Sampling
    stream: bool
    include_usage: bool


def check_model(name: object, served: str) -> None:
    if name is not None and (asked := fields.string(name, "model")) not in (served, ""):
        raise RequestError(
            f"{quoted(asked)} is not served here. Use {served!r}.",
            param="model",
            code="model_not_found",
        )


def read_request(body: Mapping[str, Any], served_model: str) -> ChatRequest:
    given = {name: value for name, value in body.items() if value is not None}
    check_model(given.get("model"), served_model)
    for name, idle_values in UNSUPPORTED.items():
        if name in given and given[name] not in idle_values:
            raise RequestError(
                "is not supported. Leave it out.", param=name, code="unsupported_parameter"
            )
    sampling = {name: given[name] for name in FIELD_NAMES if name in given}
    if (name := "max_completion_tokens") in given:
        sampling["max_tokens"] = fields.integer(given[name], name, 1)
    options = fields.mapping(given.get("stream_options", {}), "stream_options")
    usage = options.get("include_usage")
    return ChatRequest(
        read_chat(given),
        Sampling(**sampling),
        stream=fields.boolean(given.get("stream", False), "stream"),
        include_usage=usage is not None and fields.boolean(usage, "stream_options.include_usage"),
    )
