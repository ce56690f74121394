"""Feeds a template each message in the form that it keeps, and checks that nothing was lost."""

import json
from dataclasses import replace
from itertools import count

from foveal.chat_templates.probe import FIRST_SYSTEM, find_markers, marker, probe
from foveal.chat_templates.template import Form, Template, join_texts
from foveal.errors import RequestError, brief, quoted
from foveal.protocol.chat import Chat, Message
from foveal.protocol.markers import CALL_END, CALL_START

_TOOLS_NOTE = """You can call these functions:
{tools}

To call one, answer with:
<tool_call>
{{"name": "its name", "arguments": {{...}}}}
</tool_call>"""

# Names that the renderer or transformers sets, which chat_template_kwargs may not.
_RESERVED = {
    *("self", "turns", "messages", "conversations", "tools", "documents", "chat_template"),
    "image_text",
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class Renderer:
    def __init__(self, template: Template, has_call_parser: bool = False) -> None:
        """Tools are left to the template only if calls in its format can be read."""
        self._template = template
        self._can = can = probe(template)
        self.shows_own_tools = can.shows_tools and (can.calls_in_json_tags or has_call_parser)
        self._shows_own_calls = can.shows_calls and (can.calls_in_json_tags or self.shows_own_tools)

    def render(self, chat: Chat) -> str:
        """The prompt, with one placeholder for each of `chat.images`, in their order."""
        self._check_options(chat)
        turns = self._arrange(chat)
        text = self._run(turns, chat)
        self._check_text_is_shown(turns, chat)
        found, wanted = self._template.count_images(text), len(chat.images)
        if found != wanted:
            raise RequestError(
                f"The chat template wrote {found} image placeholder(s) for {wanted} image(s). "
                "Send fewer images, or start the server with another --chat-template.",
                param=chat.param,
                code="image_placeholder_mismatch",
            )
        return text

    def _check_options(self, chat: Chat) -> None:
        if chat.images and not self._template.placeholder:
            raise RequestError(
                "this model takes no images. Send text alone, or serve a model that takes them; "
                "foveal models lists those.",
                param=chat.images[0].param,
                code="images_not_supported",
            )
        for name in chat.template_kwargs.keys() & (_RESERVED | self._template.variables.keys()):
            raise RequestError(f"may not set {quoted(name)}.", param="chat_template_kwargs")

    def _arrange(self, chat: Chat) -> list[tuple[Message, Form]]:
        messages = [self._spell_out_calls(message) for message in chat.messages]
        if chat.tools and not self.shows_own_tools:
            note = _TOOLS_NOTE.format(tools="\n".join(_json(t["function"]) for t in chat.tools))
            messages.insert(0, Message("system", (note,), "tools"))

        kept: list[Message] = []
        for message in messages:
            # What the template cannot show in its own role, it can show as the user's.
            if message.role != "assistant" and not self._form(message, is_first=not kept):
                message = replace(message, role="user")
            if kept and kept[-1].role == message.role and not self._can.repeats_roles:
                before = kept.pop()
                # Inside a text, or a template that trims each part would trim the gap away.
                seam = join_texts([*before.parts[-1:], "\n\n", *message.parts[:1]], "")
                parts = (*before.parts[:-1], *seam, *message.parts[1:])
                calls = before.tool_calls + message.tool_calls
                message = replace(before, parts=parts, tool_calls=calls)
            kept.append(message)
        return [(m, self._form(m, is_first=i == 0) or "string") for i, m in enumerate(kept)]

    def _form(self, message: Message, is_first: bool) -> Form | None:
        role = FIRST_SYSTEM if is_first and message.role == "system" else message.role
        return self._can.forms.get((role, bool(message.images)))

    def _spell_out_calls(self, message: Message) -> Message:
        if message.role == "tool" and not self._shows_own_calls and self._can.shows_calls:
            return replace(message, role="user")  # its own form answers a call of its own form
        if self._shows_own_calls or not message.tool_calls:
            return message
        calls = (_json({"name": c.name, "arguments": c.arguments}) for c in message.tool_calls)
        text = "\n".join(f"{CALL_START}\n{call}\n{CALL_END}" for call in calls)
        return replace(message, parts=(*message.parts, text), tool_calls=())

    def _run(self, turns: list[tuple[Message, Form]], chat: Chat) -> str:
        tools = chat.tools if self.shows_own_tools else ()
        try:
            return self._template.run(turns, tools, **chat.template_kwargs)
        except Exception as error:  # it worked in the probe, so this chat is the cause
            raise RequestError(
                f"the model's chat template refused them ({brief(error)}).",
                param=chat.param,
                code="chat_template_error",
            ) from error

    def _check_text_is_shown(self, turns: list[tuple[Message, Form]], chat: Chat) -> None:
        """Render again with a marker for each text. The text itself may be rightly trimmed."""
        numbers, owners, marked = count(), {}, []
        for message, form in turns:
            parts = list(message.parts)
            for i, part in enumerate(parts):
                if isinstance(part, str) and part.strip():
                    parts[i] = mark = marker(next(numbers))
                    owners[mark] = message.param
            marked.append((replace(message, parts=tuple(parts)), form))
        shown = find_markers(self._run(marked, chat))
        for mark, param in owners.items():
            if mark not in shown:
                raise RequestError(
                    "the model's chat template leaves this message's text out of the prompt. "
                    "Move it into the last user message.",
                    param=param,
                    code="chat_template_error",
                )
