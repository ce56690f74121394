"""Tries a template on sample messages to learn which roles, content forms and calls it can render.

Many templates drop text silently when they are given the wrong form.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from foveal.chat_templates.template import Form, Template, Turns
from foveal.errors import ConfigError, brief
from foveal.protocol.chat import ImagePart, Message, ToolCall
from foveal.protocol.reasoning import EFFORT_LEVELS
from foveal.tool_formats.base import TemplateSample, ToolFormat
from foveal.tool_formats.parsing.template import ResponseTemplate
from foveal.tool_formats.registry import DEFAULT_FORMAT, TOOL_FORMATS, detect_format

FIRST_SYSTEM = "first system"  # often handled apart from later system messages
ONLY_CALLS = "only calls"  # an assistant's message with no content

# The form to use, by role and by whether there are images. It lacks what cannot be rendered.
Forms = dict[tuple[str, bool], Form]


def sentinel(number: int) -> str:
    """Returns text to search a prompt for. It is digits, which survive any template filter."""
    return f"90417{number:08}3"


def find_sentinels(text: str) -> set[str]:
    return set(re.findall(r"90417\d{8}3", text))


def form_key(message: Message, is_first: bool = False) -> tuple[str, bool]:
    """Returns a message's key in `Forms`."""
    if message.tool_calls and not message.parts:
        return ONLY_CALLS, False
    role = FIRST_SYSTEM if is_first and message.role == "system" else message.role
    return role, any(not isinstance(part, str) for part in message.parts)


_TEXTS = (sentinel(1), sentinel(2))  # of the message whose form is being learned
_USER_TEXT = sentinel(3)
_TOOL_NAME = sentinel(5)
_SOUGHT = sentinel(6)  # what a trial looks for

_USER = Message("user", (_USER_TEXT,))
_ASSISTANT = Message("assistant", ("Hello.",))
_QUERY = Message("query", ("What is it?",))
_DOCUMENT = Message("document", ("A cat.",))
_CALL = ToolCall("call00001", sentinel(4), {"x": 1})
_CALLER = Message("assistant", (), tool_calls=(_CALL,))
_RESULT = Message("tool", ("Done.",), extras={"tool_call_id": _CALL.id})
_FUNCTION = {"name": _TOOL_NAME, "description": "", "parameters": {"properties": {}}}
_TOOLS = ({"type": "function", "function": _FUNCTION},)


@dataclass(frozen=True)
class CallRules:
    """How a template shows past calls, and what it demands of them."""

    tool_format: ToolFormat
    is_readable: bool = True  # false if no format fits, and `tool_format` is only the default
    needs_short_ids: bool = False  # of nine characters
    takes_one_call: bool = False  # in each message
    drops_text: bool = False  # of a message that has calls
    repeats_results: bool = True
    needs_reply: bool = False  # from the assistant, between a result and the user's next turn


@dataclass(frozen=True)
class Abilities:
    """What the probe has learned about a template."""

    template: Template  # set to pass the tools where it looks for them
    forms: Forms
    forms_with_tools: Forms | None  # None if it does not show tools
    repeats_roles: bool
    system_needs_last_user: bool  # the system's text is shown only if a user's turn is last
    calls: CallRules | None  # None if it does not show calls
    effort_levels: tuple[str, ...]  # those that it does not refuse


class _Trials:
    """Renders sample chats, each message in the form that has been found to work for its role."""

    def __init__(self, template: Template, tools: Sequence[Mapping[str, object]] = ()) -> None:
        self.template = template
        self.forms: Forms = {}
        self.last_error: Exception | None = None
        self._tools = tools
        # Without and with an image.
        self._cases = (False, True) if template.placeholder else (False,)

    def show(self, *messages: Message, **variables: object) -> str:
        """Returns the prompt, which is empty if the template raises."""
        turns = [self._turn(message, is_first=i == 0) for i, message in enumerate(messages)]
        return self._run(turns, **variables)

    def learn_user(self) -> str | None:
        """Learns the forms of a user's turns, and returns what cannot be shown in them, if any."""
        self._learn("user", [], [])
        if ("user", False) not in self.forms:
            return "a user's text"
        if self.template.placeholder and ("user", True) not in self.forms:
            return f"an image as {self.template.placeholder}"
        return None

    def learn_others(self) -> None:
        self._learn("assistant", [_USER], [_USER])
        self._learn(FIRST_SYSTEM, [], [_USER])
        self._learn("system", [_USER, _ASSISTANT], [_USER])
        # A string is tried first, because a list with an empty text would count as content.
        for form in ("string", "parts"):
            if _CALL.name in self._run([self._turn(_USER), (_CALLER, form)]):
                self.forms[ONLY_CALLS, False] = form
                break
        self._learn("tool", [_USER, _CALLER], [])
        for format_type in TOOL_FORMATS:
            if format_type.result_role != "tool":
                self._learn(format_type.result_role, [_USER, *format_type.render_past(_CALLER)], [])

    def learn_pair(self) -> bool:
        """Learns the forms of a reranker's messages, and says whether their text can be shown."""
        self._learn("query", [], [_DOCUMENT])
        self._learn("document", [_QUERY], [])
        self._learn(FIRST_SYSTEM, [], [_QUERY, _DOCUMENT])
        return ("query", False) in self.forms and ("document", False) in self.forms

    def _turn(self, message: Message, is_first: bool = False) -> tuple[Message, Form]:
        return message, self.forms.get(form_key(message, is_first), "string")

    def _run(self, turns: Turns, **variables: object) -> str:
        try:
            return self.template.run(turns, self._tools, **variables)
        except Exception as error:  # a template can raise whatever Python can
            self.last_error = error
            return ""

    def _learn(self, role: str, before: list[Message], after: list[Message]) -> None:
        """Finds the forms in which a message of `role` is rendered whole between the others."""
        extras = _RESULT.extras if role == "tool" else {}
        for has_image in self._cases:
            parts = (_TEXTS[0], ImagePart(b""), _TEXTS[1]) if has_image else _TEXTS
            message = Message("system" if role == FIRST_SYSTEM else role, parts, extras=extras)
            for form in get_args(Form):
                turns = [*map(self._turn, before), (message, form), *map(self._turn, after)]
                if self._is_whole(self._run(turns), has_image):
                    self.forms[role, has_image] = form
                    break

    def _is_whole(self, shown: str, has_image: bool) -> bool:
        if re.search(rf"""text["']: ?["']{_TEXTS[0]}""", shown):
            return False  # the list was printed as Python data
        num_images = 1 if has_image else 0
        has_texts = all(text in shown for text in _TEXTS)
        return has_texts and self.template.count_images(shown) == num_images


def probe(template: Template, response_template: ResponseTemplate | None = None) -> Abilities:
    """Learns what a template can render. Raises ConfigError if it cannot show a user's turn.

    The response template may explain a tool format that is unknown.
    """
    trials = _Trials(template)
    unshown = trials.learn_user()
    if unshown:
        why = f" ({brief(trials.last_error)})" if trials.last_error else ""
        raise ConfigError(
            f"The chat template cannot show {unshown}{why}; give one that does with "
            "--chat-template."
        )
    trials.learn_others()
    with_tools = _probe_tools(template)
    with_two = trials.show(_USER, Message("user", (_SOUGHT,)))
    with_system = trials.show(Message("system", (_SOUGHT,)), _USER, _ASSISTANT)
    return Abilities(
        template=with_tools.template if with_tools else template,
        forms=trials.forms,
        forms_with_tools=with_tools.forms if with_tools else None,
        repeats_roles=_USER_TEXT in with_two and _SOUGHT in with_two,
        system_needs_last_user=_USER_TEXT in with_system and _SOUGHT not in with_system,
        calls=_probe_calls(trials, response_template),
        effort_levels=_probe_effort_levels(trials),
    )


def probe_pair(template: Template) -> Abilities | None:
    """Learns how a reranker's template shows a query and a document. None if it does not."""
    trials = _Trials(template)
    if not trials.learn_pair():
        return None
    return Abilities(
        template=template,
        forms=trials.forms,
        forms_with_tools=None,
        repeats_roles=True,
        system_needs_last_user=False,
        calls=None,
        effort_levels=EFFORT_LEVELS,
    )


def _probe_tools(template: Template) -> _Trials | None:
    """Learns the forms again with tools, which some templates put into a message's text."""
    for in_message in (False, True):
        trials = _Trials(replace(template, takes_tools_in_message=in_message), _TOOLS)
        if trials.learn_user() is None and _TOOL_NAME in trials.show(_USER):
            trials.learn_others()
            return trials
    return None


def _probe_effort_levels(trials: _Trials) -> tuple[str, ...]:
    """Returns the levels that a template accepts while thinking is on, which is when it checks."""
    if "reasoning_effort" not in trials.template.source:
        return EFFORT_LEVELS
    return tuple(
        level
        for level in EFFORT_LEVELS
        if trials.show(_USER, reasoning_effort=level, enable_thinking=True)
    )


def _probe_calls(trials: _Trials, response_template: ResponseTemplate | None) -> CallRules | None:
    sample = TemplateSample(
        name=_CALL.name,
        caller=_CALLER,
        prompt=trials.show(_USER),
        with_call=trials.show(_USER, _CALLER),
        render=lambda messages: trials.show(_USER, *messages),
        roles={role for role, has_image in trials.forms if not has_image},
        shows_calls=(ONLY_CALLS, False) in trials.forms,
        response_template=response_template,
    )
    tool_format = detect_format(sample)
    if not sample.shows_calls:  # then only a format's `render_past` can put them in
        return CallRules(tool_format) if tool_format else None

    def shows(*messages: Message) -> bool:
        return _SOUGHT in trials.show(_USER, *messages)

    def caller(*calls: ToolCall) -> Message:
        return replace(_CALLER, tool_calls=calls)

    second_call = replace(_CALL, id="call00002", name=_SOUGHT)
    second_result = Message("tool", (_SOUGHT,), extras={"tool_call_id": second_call.id})
    question = Message("user", (_SOUGHT,))
    asks_after_result = shows(_CALLER, _RESULT, question)
    return CallRules(
        tool_format=tool_format or DEFAULT_FORMAT,
        is_readable=tool_format is not None,
        needs_short_ids=not shows(caller(replace(second_call, id="call_1"))),
        takes_one_call=not shows(caller(_CALL, second_call)),
        drops_text=not shows(replace(_CALLER, parts=(_SOUGHT,))),
        repeats_results=shows(caller(_CALL, _CALL), _RESULT, second_result),
        needs_reply=not asks_after_result and shows(_CALLER, _RESULT, _ASSISTANT, question),
    )
