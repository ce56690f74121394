"""Finds transformers' response template for a model, which describes the parts of its answers."""

import re
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from transformers.utils.chat_parsing import parse_response

from foveal.protocol.markers import (
    MISTRAL_THINK,
    THINK,
    THINK_AND_ANSWER,
    CallFormat,
    ReasoningFormat,
)

ResponseTemplate = Mapping[str, Any]

# For each syntax: a model type that transformers describes, and what is changed in its description.
_AMENDMENTS: dict[str, tuple[str, dict[str, Any]]] = {
    # transformers trims each value, where only the line break at either end belongs to the format.
    "xml": (
        "qwen3_5",
        {
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?"
                r"(?:</parameter>(?=\s*(?:<parameter=|\Z))|\Z)"
            }
        },
    ),
    # transformers reads neither a hyphen in a name or a key, nor the None that the template writes.
    "gemma": (
        "gemma4",
        {
            "open_pattern": r"\s*<\|tool_call>call:(?P<name>[^{}<>\n]+)(?=\{)",
            "content": "text",
            "content_args": {},
        },
    ),
}


def find_response_template(model_type: str) -> ResponseTemplate | None:
    """Returns the template that transformers has for checkpoints of this type that ship none."""
    from transformers.cli.serving.utils import get_response_template

    configs = (
        SimpleNamespace(model_type=t) for t in (model_type, model_type.removesuffix("_text"))
    )
    return next(filter(None, (get_response_template(None, c) for c in configs)), None)


def calls_template(call_format: CallFormat) -> ResponseTemplate | None:
    """Returns the template that reads this format's calls, unless their arguments are JSON."""
    if call_format.syntax not in _AMENDMENTS:
        return None
    model_type, changes = _AMENDMENTS[call_format.syntax]
    template = find_response_template(model_type)
    assert template, f"transformers has no response template for {model_type}"
    return only_calls(template, changes)


def only_calls(template: ResponseTemplate, changes: Mapping[str, Any] = {}) -> ResponseTemplate:
    """Returns a template that takes everything but the calls for text."""
    calls = {**template["fields"]["tool_calls"], **changes}
    for name in ("open_pattern", "close_pattern"):
        if calls.get(name, "").startswith(r"\s*<"):
            # Otherwise the pattern is tried again from each blank of a long run.
            calls[name] = r"\s*(*SKIP)" + calls[name].removeprefix(r"\s*")
    return {**template, "fields": {"tool_calls": calls, "content": {"content": "text"}}}


def reads_call(template: ResponseTemplate, text: str, name: str) -> bool:
    """Says whether the template finds the call to `name` in a rendered chat."""
    try:
        return name in str(parse_response(text, only_calls(template), prefix="")["tool_calls"])
    except (ValueError, TypeError, LookupError):
        return False


def call_delimiters(template: ResponseTemplate) -> str:
    """Returns text that holds each delimiter of the template's calls, without a regex's escapes."""
    return re.sub(r"\\+", "", str(template["fields"]["tool_calls"]))


def find_reasoning_format(
    template: ResponseTemplate | None, chat_template: str, added_tokens: Collection[str]
) -> ReasoningFormat | None:
    """Returns the tags that a model thinks in, if its chat template or vocabulary has any."""
    think = THINK_AND_ANSWER if THINK_AND_ANSWER.answer_start in added_tokens else THINK
    formats = [think, MISTRAL_THINK]
    for name in ("reasoning_content", "thinking"):
        field = template.get("fields", {}).get(name, {}) if template else {}
        start, end = field.get("open"), field.get("close")
        if isinstance(start, str) and isinstance(end, str) and end.strip() != THINK.end:
            formats.insert(0, ReasoningFormat(start.strip(), end.strip()))
    return next((f for f in formats if f.end in chat_template or f.end in added_tokens), None)
