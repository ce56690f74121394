"""Reads a request to Anthropic's Messages API. Known fields are honoured or refused."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from foveal.api.anthropic.content import read_blocks, read_messages
from foveal.api.paragraphs import join_paragraphs
from foveal.api.unsupported import Unsupported, not_supported, refuse_fields, refuse_indirect_tool
from foveal.protocol.chat import Chat, Message
from foveal.protocol.constraint import Constraint, read_schema
from foveal.protocol.openai.messages import continuing, read_effort, with_extra_fields
from foveal.protocol.openai.tools import read_tools
from foveal.protocol.sampling import Sampling
from foveal.protocol.tools import ToolChoice
from foveal.utils import validation

_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
_UNSUPPORTED: Unsupported = {
    "compaction": (),
    "container": ("", {}),
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    "server_timeout_minutes": (),
    "thread": (),
}


class MessagesRequest(NamedTuple):
    chat: Chat
    sampling: Sampling
    stream: bool


def read_request(body: Mapping[str, Any]) -> MessagesRequest:
    given = validation.present(body, "request")
    thinking = validation.present(given.get("thinking", {}), "thinking")
    budget = validation.integer(thinking.get("budget_tokens", -1), "thinking.budget_tokens", -1)
    stops = validation.items(given.get("stop_sequences", ()), "stop_sequences")
    sampling = Sampling(
        max_tokens=validation.integer(given.get("max_tokens"), "max_tokens", 1),
        stop=[validation.string(*stop) for stop in stops],
        thinking_token_budget=budget,
        include_reasoning=thinking.get("display") != "omitted",
        **{name: given[name] for name in ("temperature", "top_p", "top_k") if name in given},
    )
    stream = validation.boolean(given.get("stream", False), "stream")
    return MessagesRequest(read_chat(given), sampling, stream)


def read_chat(body: Mapping[str, Any]) -> Chat:
    given = validation.present(body, "request")
    refuse_fields(given, _UNSUPPORTED)
    _refuse_context_edits(given)
    messages = read_messages(given.get("messages"))
    if system := read_blocks(given.get("system", ""), "system"):
        messages.insert(0, Message("system", system, "system"))
    output = validation.present(given.get("output_config", {}), "output_config")
    refuse_fields(output, {"task_budget": ()}, "output_config")
    chat = Chat(tuple(messages), *_read_tools(given), _read_format(output, given))
    chat = replace(with_extra_fields(chat, given), reasoning_effort=_read_effort(output, given))
    return continuing(chat) if messages[-1].role == "assistant" else chat


def _refuse_context_edits(given: Mapping[str, Any]) -> None:
    """Refuses each edit of the conversation, but for one that keeps all of the thinking."""
    management = validation.present(given.get("context_management", {}), "context_management")
    for item, param in validation.items(management.get("edits", ()), "context_management.edits"):
        edit = validation.mapping(item, param)
        is_of_thinking = str(edit.get("type")).startswith("clear_thinking_")
        if not (is_of_thinking and edit.get("keep") in ("all", {"type": "all"})):
            raise not_supported(param, "Leave it out, and shorten the messages yourself")


def _read_effort(output: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    """A model thinks only when it is asked to, as at Anthropic."""
    thinking = validation.mapping(given.get("thinking", {"type": "disabled"}), "thinking")
    kinds = ("enabled", "adaptive", "disabled")
    effort = read_effort(output.get("effort"), "output_config.effort")
    is_off = validation.choice(thinking.get("type"), kinds, "thinking.type") == "disabled"
    return "none" if is_off else effort or "high"


def _read_format(output: Mapping[str, Any], given: Mapping[str, Any]) -> Constraint | None:
    param = "output_config.format" if "format" in output else "output_format"
    if (stated := output.get("format", given.get("output_format"))) is None:
        return None
    validation.choice(
        validation.mapping(stated, param).get("type"), ("json_schema",), f"{param}.type"
    )
    return read_schema(stated.get("schema"), f"{param}.schema")


def _read_tools(given: Mapping[str, Any]) -> tuple[tuple[Any, ...], ToolChoice | None]:
    """Puts them in the Responses API's shape, which is also flat."""
    tools = [_read_tool(*item) for item in validation.items(given.get("tools", ()), "tools")]
    choice = validation.present(given.get("tool_choice", {"type": "auto"}), "tool_choice")
    kind = validation.choice(choice.get("type"), tuple(_CHOICES), "tool_choice.type")
    name = "disable_parallel_tool_use"
    is_serial = validation.boolean(choice.get(name, False), f"tool_choice.{name}")
    named = _CHOICES[kind] or {"name": choice.get("name")}
    request = {"tools": tools, "tool_choice": named, "parallel_tool_calls": not is_serial}
    return read_tools(request, nested=False)


def _read_tool(value: object, param: str) -> dict[str, Any]:
    tool = validation.present(value, param)
    validation.choice(tool.get("type", "custom"), ("custom",), f"{param}.type")
    refuse_indirect_tool(tool, param)
    function: dict[str, Any] = {
        name: tool[name] for name in ("name", "description", "strict") if name in tool
    }
    examples = validation.items(tool.get("input_examples", ()), f"{param}.input_examples")
    if examples:  # templates have no other place for them
        description = validation.string(tool.get("description", ""), f"{param}.description")
        inputs = [validation.json_object(*example) for example in examples]
        listed = f"Example inputs: {json.dumps(inputs, ensure_ascii=False)}"
        function["description"] = join_paragraphs([description, listed])
    function["parameters"] = validation.mapping(tool.get("input_schema"), f"{param}.input_schema")
    return function
