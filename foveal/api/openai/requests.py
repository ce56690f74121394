"""Reads the fields that all of OpenAI's requests have. Known fields are honoured or refused.

Unknown fields are ignored.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from foveal.api.unsupported import Unsupported, refuse_fields
from foveal.errors import RequestError, quoted
from foveal.protocol.sampling import FIELD_NAMES, Sampling
from foveal.service.backend import Source
from foveal.utils import validation

# Other servers' fields that foveal refuses, each with the neutral values that it accepts.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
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
# The arguments of DeepSeek-OCR's logits processor, and the sampling fields that they are.
_XARGS = {
    "ngram_size": "no_repeat_ngram_size",
    "window_size": "no_repeat_window",
    "whitelist_token_ids": "no_repeat_exempt_ids",
}


@dataclass(frozen=True)
class CompletionRequest:
    source: Source
    sampling: Sampling
    stream: bool
    usage: Literal["never", "last", "always"]  # which of a stream's chunks have it
    request_id: str | None


def accepted_fields(body: Mapping[str, Any], also_refused: Unsupported) -> dict[str, Any]:
    given = validation.present(body, "request")
    refuse_fields(given, {**UNSUPPORTED, **also_refused})
    for name in ("store", "spaces_between_special_tokens"):  # no space is ever put between them
        validation.boolean(given.get(name, False), name)
    return given


def with_sampling(source: Source, given: Mapping[str, Any]) -> CompletionRequest:
    sampling = _read_xargs(given) | {name: given[name] for name in FIELD_NAMES if name in given}
    if (name := "max_completion_tokens") in given:
        sampling["max_tokens"] = validation.integer(given[name], name, 1)
    options = validation.present(given.get("stream_options", {}), "stream_options")
    at_end, always = (
        validation.boolean(options.get(name, False), f"stream_options.{name}")
        for name in ("include_usage", "continuous_usage_stats")
    )
    request_id = validation.string(given.get("request_id", ""), "request_id")
    return CompletionRequest(
        source,
        Sampling(**sampling),
        stream=validation.boolean(given.get("stream", False), "stream"),
        usage="always" if always else "last" if at_end else "never",
        request_id=request_id[:256] or None,
    )


def _read_xargs(given: Mapping[str, Any]) -> dict[str, Any]:
    xargs = validation.present(given.get("vllm_xargs", {}), "vllm_xargs")
    for name in xargs.keys() - _XARGS.keys():
        raise RequestError(
            f"{quoted(name)} is not supported. Use {', '.join(_XARGS)}.",
            param="vllm_xargs",
            code="unsupported_parameter",
        )
    return {"no_repeat_window": 100} | {_XARGS[k]: v for k, v in xargs.items()} if xargs else {}
