"""Tries a template on sample messages to learn which roles, content forms and calls it can render.

Many templates drop text silently when they are given the wrong form.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from foveal.chat_templates.response_template import ResponseTemplate, reads_call
from foveal.chat_templates.template import Form, Template
from foveal.errors import ConfigError, brief
from foveal.protocol import markers
from foveal.protocol.chat import ImagePart, Message, ToolCall
from foveal.protocol.markers import CallFormat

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
    if message.tool_calls and not message.parts:
        return ONLY_CALLS, False
    role = FIRST_SYSTEM if is_first and message.role == "system" else message.role
    return role, bool(message.images)


_USER, _ASSISTANT = Message("user", (sentinel(3),)), Message("assistant", ("Hello.",))
_CALL = ToolCall("call00001", sentinel(4), {"x": 1})
_CALLER = Message("assistant", (), tool_calls=(_CALL,))
_RESULT = Message("tool", ("Done.",), extras={"tool_call_id": _CALL.id})
_GLM_CALLER = Message("assistant", ("{}",), extras={"metadata": _CALL.name})
_FUNCTION = {"name": sentinel(5), "description": "", "parameters": {"properties": {}}}
_TOOLS = ({"type": "function", "function": _FUNCTION},)
_ARGUMENTS = {"json": '{"x": 1}', "xml": "<parameter=x>", "gemma": "{x:1}"}
_MARKED_FORMATS = (
    *(markers.HERMES, markers.QWEN_XML, markers.GEMMA),
    *(markers.MISTRAL, markers.MISTRAL_SENTENCEPIECE),
)


@dataclass(frozen=True)
class CallRules:
    """How a template shows past calls, and what it demands of them."""

    call_format: CallFormat | None  # None if foveal has no grammar for it
    is_readable: bool = True  # by a parser of that format, or by the response template
    needs_short_ids: bool = False  # of nine characters
    takes_one_call: bool = False  # in each message
    drops_text: bool = False  # of a message that has calls
    repeats_results: bool = True
    needs_reply: bool = False  # from the assistant, between a result and the user's next turn


@dataclass(frozen=True)
class Abilities:
    template: Template  # set to pass the tools where it looks for them
    forms: Forms
    forms_with_tools: Forms | None  # None if it does not show tools
    repeats_roles: bool
    system_needs_last_user: bool  # the system's text is shown only if a user's turn is last
    calls: CallRules | None  # None if it does not show calls


class _Trials:
    def __init__(self, template: Template, tools: Sequence[Any] = ()) -> None:
        self.template, self._tools = template, tools
        self.forms: Forms = {}
        self.last_error: Exception | None = None
        # Without and with an image.
        self._cases = (False, True) if template.placeholder else (False,)

    def show(self, *messages: Message) -> str:
        return self._run([self._turn(m, is_first=i == 0) for i, m in enumerate(messages)])

    def learn_user(self) -> bool | None:
        """Returns None if a user's turns can be shown, or else whether only images cannot."""
        self._learn("user", [], [])
        return next((case for case in self._cases if ("user", case) not in self.forms), None)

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
        self._learn("observation", [_USER, _GLM_CALLER], [])

    def _turn(self, message: Message, is_first: bool = False) -> tuple[Message, Form]:
        return message, self.forms.get(form_key(message, is_first), "string")

    def _run(self, turns: Sequence[tuple[Message, Form]]) -> str:
        try:
            return self.template.run(turns, self._tools)
        except Exception as error:  # a template can raise whatever Python can
            self.last_error = error
            return ""

    def _learn(self, role: str, before: list[Message], after: list[Message]) -> None:
        """Finds the forms in which a message of `role` is rendered whole between the others."""
        texts = (sentinel(1), sentinel(2))
        for has_image in self._cases:
            parts = (texts[0], ImagePart(b""), texts[1]) if has_image else texts
            extras = _RESULT.extras if role == "tool" else {}
            message = Message(role.removeprefix("first "), parts, extras=extras)
            for form in get_args(Form):
                turns = [*map(self._turn, before), (message, form), *map(self._turn, after)]
                if self._is_whole(self._run(turns), texts, has_image):
                    self.forms[role, has_image] = form
                    break

    def _is_whole(self, shown: str, texts: tuple[str, ...], has_image: bool) -> bool:
        # The list was printed as Python data.
        dumped = re.search(rf"""text["']: ?["']{texts[0]}""", shown)
        num_images = self.template.count_images(shown)
        return all(text in shown for text in texts) and not dumped and num_images == has_image


def probe(template: Template, response_template: ResponseTemplate | None = None) -> Abilities:
    trials = _Trials(template)
    if (fails_on_images := trials.learn_user()) is not None:
        what = f"an image as {template.placeholder}" if fails_on_images else "a user's text"
        why = f" ({brief(trials.last_error)})" if trials.last_error else ""
        raise ConfigError(
            f"The chat template cannot show {what}{why}; give one that does with --chat-template."
        )
    trials.learn_others()
    with_tools = _probe_tools(template)
    with_two = trials.show(_USER, replace(_USER, parts=(sentinel(6),)))
    with_system = trials.show(Message("system", (sentinel(6),)), _USER, _ASSISTANT)
    return Abilities(
        with_tools.template if with_tools else template,
        trials.forms,
        with_tools.forms if with_tools else None,
        repeats_roles=sentinel(3) in with_two and sentinel(6) in with_two,
        system_needs_last_user=sentinel(3) in with_system and sentinel(6) not in with_system,
        calls=_probe_calls(trials, response_template),
    )


def _probe_tools(template: Template) -> _Trials | None:
    """Learns the forms again with tools, which some templates put into a message's text."""
    for in_message in (False, True):
        trials = _Trials(replace(template, takes_tools_in_message=in_message), _TOOLS)
        if trials.learn_user() is None and sentinel(5) in trials.show(_USER):
            trials.learn_others()
            return trials
    return None


def _probe_calls(trials: _Trials, response_template: ResponseTemplate | None) -> CallRules | None:
    if (ONLY_CALLS, False) not in trials.forms:
        is_glm = ("observation", False) in trials.forms
        is_glm = is_glm and markers.GLM.start + _CALL.name in trials.show(_USER, _GLM_CALLER)
        return CallRules(markers.GLM, takes_one_call=True) if is_glm else None

    def shows(*messages: Message) -> bool:
        return sentinel(6) in trials.show(_USER, *messages)

    shown = trials.show(_USER, _CALLER)
    call_format = _find_call_format(shown, trials.show(_USER))
    is_described = bool(response_template and reads_call(response_template, shown, _CALL.name))
    second, text = replace(_CALL, id="call00002", name=sentinel(6)), (sentinel(6),)
    both = replace(_CALLER, tool_calls=(_CALL, second))
    second_result = Message("tool", text, extras={"tool_call_id": second.id})
    asks = replace(_USER, parts=text)
    return CallRules(
        call_format,
        is_readable=bool(call_format) or is_described,
        needs_short_ids=not shows(replace(_CALLER, tool_calls=(replace(second, id="call_1"),))),
        takes_one_call=not shows(both),
        drops_text=not shows(replace(_CALLER, parts=text)),
        repeats_results=shows(replace(both, tool_calls=(_CALL,) * 2), _RESULT, second_result),
        needs_reply=not shows(_CALLER, _RESULT, asks) and shows(_CALLER, _RESULT, _ASSISTANT, asks),
    )


def _find_call_format(with_call: str, prompt: str) -> CallFormat | None:
    def sample(form: CallFormat) -> str:
        return form.opening + form.head(_CALL.name) + _ARGUMENTS[form.syntax]

    def squeezed(text: str) -> str:
        return "".join(text.split())

    # Spacing is compared first, because some formats differ in nothing else.
    for normalise in (str, squeezed):
        for form in _MARKED_FORMATS:
            if normalise(form.start + sample(form)) in normalise(with_call):
                return form
    return markers.LLAMA if with_call.startswith(prompt + sample(markers.LLAMA)) else None
