"""Renders a chat with each message in a form that its template keeps, and checks the result."""

from dataclasses import replace

from foveal.chat_templates import tool_turns
from foveal.chat_templates.probe import (
    Abilities,
    CallRules,
    Forms,
    find_sentinels,
    form_key,
    sentinel,
)
from foveal.chat_templates.template import Turns, join_texts
from foveal.errors import RequestError, brief, quoted
from foveal.protocol.chat import Chat, Message, Part
from foveal.protocol.reasoning import nearest_effort
from foveal.tool_formats.base import ToolFormat
from foveal.tool_formats.registry import DEFAULT_FORMAT

# Names that the renderer or transformers sets, which chat_template_kwargs may not.
_RESERVED = {
    "self",
    "turns",
    "messages",
    "conversations",
    "tools",
    "documents",
    "chat_template",
    "image_text",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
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


def _with_system_in_results(messages: list[Message], rules: CallRules | None) -> list[Message]:
    """Joins each system message inside a tool loop to the result beside it.

    As a user's turn it would end the loop, and a template then drops the model's earlier thinking.
    """
    result_role = rules.tool_format.result_role if rules else "tool"
    kept: list[Message] = []
    notes: list[Message] = []  # the system messages since the last one that was kept
    for message in [*messages, None]:
        if message and message.role == "system" and kept:
            notes.append(message)
            continue
        if notes and kept[-1].role == result_role:
            kept[-1] = replace(kept[-1], parts=_join_parts([kept[-1], *notes]))
        elif notes and message and message.role == result_role:
            message = replace(message, parts=_join_parts([*notes, message]))
        else:
            kept += notes
        notes = []
        if message:
            kept.append(message)
    return kept


def _join_parts(messages: list[Message]) -> tuple[Part, ...]:
    """Puts a blank line between the messages."""
    parts = [part for message in messages for part in ("\n\n", *message.parts)][1:]
    return join_texts(parts, "")


class Renderer:
    """Renders chats with one template, in the ways that a probe has found to work."""

    def __init__(self, abilities: Abilities) -> None:
        self._abilities = abilities
        self._template = self._abilities.template
        self.call_rules = self._abilities.calls

    def tool_format(self, chat: Chat) -> ToolFormat:
        """Returns the format in which the prompt asks for calls."""
        if self.call_rules and self._tool_forms(chat):
            return self.call_rules.tool_format
        return DEFAULT_FORMAT

    def render(self, chat: Chat) -> str:
        """Returns the prompt, with one placeholder for each of `chat.images`, in their order."""
        self._check_options(chat)
        turns = self._arrange(chat)
        text = self._run(turns, chat)
        self._check_text_is_shown(turns, chat)
        found = self._template.count_images(text)
        wanted = len(chat.images)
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
        reserved = chat.template_kwargs.keys() & (_RESERVED | self._template.variables.keys())
        if reserved:
            raise RequestError(
                f"may not set {quoted(min(reserved))}, which foveal sets. Leave it out.",
                param="chat_template_kwargs",
            )

    def _tool_forms(self, chat: Chat) -> Forms | None:
        """Returns the forms to use if the template is to show the tools itself.

        It does if calls in its format can be parsed, and enforced where the chat needs that.
        """
        rules = self.call_rules
        if not (rules and rules.is_readable):
            return None
        if chat.tool_choice and not rules.tool_format.can_serve(chat.tool_choice, chat.constraint):
            return None
        return self._abilities.forms_with_tools

    def _rules_for_past_calls(self, chat: Chat) -> CallRules | None:
        """Returns the template's rules if it is to show past calls itself."""
        rules = self.call_rules
        if rules and rules.is_readable and rules.tool_format == self.tool_format(chat):
            return rules
        return None

    def _arrange(self, chat: Chat) -> Turns:
        """Returns the messages as the template can show them, each with its form."""
        rules = self._rules_for_past_calls(chat)
        tool_forms = self._tool_forms(chat) if chat.tools else None
        forms = tool_forms or self._abilities.forms
        if rules:
            messages = [tool_turns.rename(message, rules) for message in chat.messages]
        else:
            messages = [DEFAULT_FORMAT.spell_out_calls(message) for message in chat.messages]
        if chat.tools and not tool_forms:
            messages.insert(0, DEFAULT_FORMAT.describe_tools(chat.tools))
        if ("system", False) not in forms:
            messages = _with_system_in_results(messages, rules)
        messages = self._fit_roles(messages, forms, rules)
        if rules:
            messages = list(tool_turns.fit_turns(messages, rules))
        if self._abilities.system_needs_last_user:
            messages = _with_system_in_last_user(messages)
        return [
            (message, forms.get(form_key(message, is_first=i == 0), "string"))
            for i, message in enumerate(messages)
        ]

    def _fit_roles(
        self, messages: list[Message], forms: Forms, rules: CallRules | None
    ) -> list[Message]:
        """Gives the user each message whose role cannot be shown, and joins those that repeat."""
        kept: list[Message] = []
        for message in messages:
            is_shown = form_key(message, is_first=not kept) in forms
            # The template's tool role only fits its own format.
            is_stray = message.role == "tool" and self.call_rules and not rules
            if message.role != "assistant" and (is_stray or not is_shown):
                message = replace(message, role="user")
            if kept and kept[-1].role == message.role and not self._may_repeat(message.role, rules):
                message = _joined(kept.pop(), message)
            kept.append(message)
        return kept

    def _may_repeat(self, role: str, rules: CallRules | None) -> bool:
        if rules and rules.repeats_results and role == rules.tool_format.result_role:
            return True
        return self._abilities.repeats_roles

    def _run(self, turns: Turns, chat: Chat) -> str:
        tools = chat.tools if self._tool_forms(chat) else ()
        kwargs = dict(chat.template_kwargs)
        kwargs["add_generation_prompt"] = chat.ending == "new turn"
        kwargs["continue_final_message"] = chat.ending == "open turn"
        effort = nearest_effort(chat.reasoning_effort, self._abilities.effort_levels)
        if effort:
            kwargs.setdefault("reasoning_effort", effort)
        try:
            return self._template.run(turns, tools, **kwargs)
        except Exception as error:  # it worked in the probe, so this chat is the cause
            raise RequestError(
                f"the model's chat template refused these messages ({brief(error)}).",
                param=chat.param,
                code="chat_template_error",
            ) from error

    def _check_text_is_shown(self, turns: Turns, chat: Chat) -> None:
        """Raises if the template drops any message's text.

        It renders again with a sentinel in place of each text, since a template may rightly trim or
        alter the text itself. A template whose format has no place for text beside a call may drop
        that, since the model wrote it and the caller only sends it back.
        """
        params: dict[str, str] = {}  # of each sentinel's message
        probed = []
        drops_text = self.call_rules and self.call_rules.drops_text
        for message, form in turns:
            may_drop = drops_text and message.tool_calls
            parts = list(message.parts)
            for i, part in enumerate(parts):
                if isinstance(part, str) and part.strip() and not may_drop:
                    stand_in = sentinel(len(params))
                    parts[i] = stand_in
                    params[stand_in] = message.param
            probed.append((replace(message, parts=tuple(parts)), form))
        shown = find_sentinels(self._run(probed, chat))
        dropped = [param for stand_in, param in params.items() if stand_in not in shown]
        if dropped:
            raise RequestError(
                "the model's chat template leaves this message's text out of the prompt. "
                "Move it into the last user message.",
                param=dropped[0],
                code="chat_template_error",
            )
