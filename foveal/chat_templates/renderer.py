"""Renders a chat with each message in a form that its template keeps, and checks the result."""

import json
from dataclasses import replace
from itertools import count

from foveal.chat_templates.probe import FIRST_SYSTEM, find_sentinels, probe, sentinel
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
        """Probes the template.

        It renders the tools itself only if its call format can be parsed.
        """
        self._template = template
        self._abilities = abilities = probe(template)
        self.shows_own_tools = abilities.shows_tools and (
            abilities.calls_in_json_tags or has_call_parser
        )
        self._shows_own_calls = abilities.shows_calls and (
            abilities.calls_in_json_tags or self.shows_own_tools
        )

    def render(self, chat: Chat) -> str:
        """Returns the prompt, with one placeholder for each of `chat.images`, in their order."""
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
            raise RequestError(
                f"may not set {quoted(name)}, which foveal sets. Leave it out.",
                param="chat_template_kwargs",
            )

    def _arrange(self, chat: Chat) -> list[tuple[Message, Form]]:
        messages = [self._spell_out_calls(message) for message in chat.messages]
        if chat.tools and not self.shows_own_tools:
            note = _TOOLS_NOTE.format(tools="\n".join(_json(t["function"]) for t in chat.tools))
            messages.insert(0, Message("system", (note,), "tools"))

        kept: list[Message] = []
        for message in messages:
            # A message that the template cannot render in its own role becomes the user's.
            if message.role != "assistant" and not self._form(message, is_first=not kept):
                message = replace(message, role="user")
            if kept and kept[-1].role == message.role and not self._abilities.repeats_roles:
                before = kept.pop()
                # The blank line goes inside a text part, because some templates trim each part.
                seam = join_texts([*before.parts[-1:], "\n\n", *message.parts[:1]], "")
                parts = (*before.parts[:-1], *seam, *message.parts[1:])
                calls = before.tool_calls + message.tool_calls
                message = replace(before, parts=parts, tool_calls=calls)
            kept.append(message)
        return [(m, self._form(m, is_first=i == 0) or "string") for i, m in enumerate(kept)]

    def _form(self, message: Message, is_first: bool) -> Form | None:
        role = FIRST_SYSTEM if is_first and message.role == "system" else message.role
        return self._abilities.forms.get((role, bool(message.images)))

    def _spell_out_calls(self, message: Message) -> Message:
        if message.role == "tool" and not self._shows_own_calls and self._abilities.shows_calls:
            # The template's tool role only fits its own call format.
            return replace(message, role="user")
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
                f"the model's chat template refused these messages ({brief(error)}).",
                param=chat.param,
                code="chat_template_error",
            ) from error

    def _check_text_is_shown(self, turns: list[tuple[Message, Form]], chat: Chat) -> None:
        """Raises if the template drops any message's text.

        It renders again with a sentinel in place of each text, since a template may rightly trim or
        alter the text itself.
        """
        numbers, owners, probed = count(), {}, []
        for message, form in turns:
            parts = list(message.parts)
            for i, part in enumerate(parts):
                if isinstance(part, str) and part.strip():
                    parts[i] = placed = sentinel(next(numbers))
                    owners[placed] = message.param
            probed.append((replace(message, parts=tuple(parts)), form))
        shown = find_sentinels(self._run(probed, chat))
        for placed, param in owners.items():
            if placed not in shown:
                raise RequestError(
                    "the model's chat template leaves this message's text out of the prompt. "
                    "Move it into the last user message.",
                    param=param,
                    code="chat_template_error",
                )
