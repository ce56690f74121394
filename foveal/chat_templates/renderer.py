"""Renders a chat with each message in a form that its template keeps, and checks the result."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from foveal.chat_templates import tool_turns
from foveal.chat_templates.probe import CallRules, Forms, find_sentinels, form_key, probe, sentinel
from foveal.chat_templates.response_template import ResponseTemplate
from foveal.chat_templates.template import Form, Template, join_texts
from foveal.errors import RequestError, brief, quoted
from foveal.protocol.chat import Chat, Message
from foveal.protocol.markers import HERMES, LLAMA, CallFormat
from foveal.protocol.tools import needs_grammar

# Names that the renderer or transformers sets, which chat_template_kwargs may not.
_RESERVED = {
    *("self", "turns", "messages", "conversations", "tools", "documents", "chat_template"),
    "image_text",
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}


def _joined(first: Message, second: Message) -> Message:
    # The blank line goes inside a text part, because some templates trim each part.
    seam = join_texts([*first.parts[-1:], "\n\n", *second.parts[:1]], "")
    parts = (*first.parts[:-1], *seam, *second.parts[1:])
    return replace(first, parts=parts, tool_calls=first.tool_calls + second.tool_calls)


def _with_system_in_last_user(messages: list[Message]) -> list[Message]:
    system, *rest = messages
    users = [i for i, message in enumerate(rest) if message.role == "user"]
    if system.role != "system" or not users or rest[-1].role == "user":
        return messages
    rest[users[-1]] = _joined(replace(system, role="user"), rest[users[-1]])
    return rest


class Renderer:
    def __init__(
        self, template: Template, response_template: ResponseTemplate | None = None
    ) -> None:
        """Probes the template. The response template may explain a call format that is unknown."""
        self._abilities = probe(template, response_template)
        self._template = self._abilities.template
        self.call_rules = self._abilities.calls

    def call_format(self, chat: Chat) -> CallFormat | None:
        """Returns the format that the prompt asks for, or None for the response template's."""
        if self.call_rules and self._tool_forms(chat):
            return self.call_rules.call_format
        return HERMES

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

    def _tool_forms(self, chat: Chat) -> Forms | None:
        """Returns the forms to use if the template is to show the tools itself.

        It does if calls in its format can be parsed, and enforced where the chat needs that.
        """
        rules, choice = self.call_rules, chat.tool_choice
        if not (rules and rules.is_readable):
            return None
        if choice and (call_format := rules.call_format):
            names = "".join(function.name for function in choice.functions)
            if not call_format.quotes_name and re.search(r"[<>{}\n]", names):
                return None
            if call_format is LLAMA and chat.constraint and not choice.is_required:
                return None  # its calls could not be told from an answer in JSON
        elif choice and needs_grammar(chat.constraint, choice):
            return None
        return self._abilities.forms_with_tools

    def _own_calls(self, chat: Chat) -> CallRules | None:
        """Returns the template's rules if it is to show past calls itself."""
        rules = self.call_rules
        return rules if rules and rules.call_format is self.call_format(chat) else None

    def _arrange(self, chat: Chat) -> list[tuple[Message, Form]]:
        abilities, rules = self._abilities, self._own_calls(chat)
        tool_forms = self._tool_forms(chat) if chat.tools else None
        forms, messages = tool_forms or abilities.forms, list(chat.messages)
        if rules:
            messages = [tool_turns.rename(message, rules) for message in messages]
        else:
            messages = [tool_turns.spell_out_calls(message) for message in messages]
        if chat.tools and not tool_forms:
            messages.insert(0, tool_turns.describe_tools(chat.tools))

        kept: list[Message] = []
        for message in messages:
            # A message that the template cannot render in its own role becomes the user's. The
            # template's tool role only fits its own call format.
            is_shown = form_key(message, is_first=not kept) in forms
            is_stray = message.role == "tool" and self.call_rules and not rules
            if message.role != "assistant" and (is_stray or not is_shown):
                message = replace(message, role="user")
            is_result = message.role in ("tool", "observation")
            may_repeat = abilities.repeats_roles or (is_result and rules and rules.repeats_results)
            if kept and kept[-1].role == message.role and not may_repeat:
                message = _joined(kept.pop(), message)
            kept.append(message)
        if rules:
            kept = list(tool_turns.fit_turns(kept, rules))
        if abilities.system_needs_last_user:
            kept = _with_system_in_last_user(kept)
        return [(m, forms.get(form_key(m, is_first=i == 0), "string")) for i, m in enumerate(kept)]

    def _run(self, turns: list[tuple[Message, Form]], chat: Chat) -> str:
        tools = chat.tools if self._tool_forms(chat) else ()
        kwargs = {**chat.template_kwargs, "add_generation_prompt": chat.ending == "new turn"}
        kwargs["continue_final_message"] = chat.ending == "open turn"
        if chat.reasoning_effort:
            with suppress(Exception):  # a template may know only some of OpenAI's levels
                effort: dict[str, Any] = {"reasoning_effort": chat.reasoning_effort}
                return self._template.run(turns, tools, **effort | kwargs)
        try:
            return self._template.run(turns, tools, **kwargs)
        except Exception as error:  # it worked in the probe, so this chat is the cause
            raise RequestError(
                f"the model's chat template refused these messages ({brief(error)}).",
                param=chat.param,
                code="chat_template_error",
            ) from error

    def _check_text_is_shown(self, turns: list[tuple[Message, Form]], chat: Chat) -> None:
        """Raises if the template drops any message's text.

        It renders again with a sentinel in place of each text, since a template may rightly trim or
        alter the text itself. A template whose format has no place for text beside a call may drop
        that, since the model wrote it and the caller only sends it back.
        """
        numbers, owners, probed = count(), {}, []
        drops_text = self.call_rules and self.call_rules.drops_text
        for message, form in turns:
            parts = list(message.parts)
            for i, part in enumerate(parts):
                if (
                    isinstance(part, str)
                    and part.strip()
                    and not (drops_text and message.tool_calls)
                ):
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
