"""Tries a template on sample messages to learn which roles and content forms it can render.

Many templates drop text silently when they are given the wrong form.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from foveal.chat_templates.template import Form, Template
from foveal.errors import ConfigError, brief
from foveal.protocol.chat import ImagePart, Message, ToolCall

FIRST_SYSTEM = "first system"  # often handled apart from later system messages


def sentinel(number: int) -> str:
    """Returns text to search a prompt for. It is digits, which survive any template filter."""
    return f"90417{number:08}3"


def find_sentinels(text: str) -> set[str]:
    return set(re.findall(r"90417\d{8}3", text))


@dataclass(frozen=True)
class Abilities:
    # The form to use, by role and by whether there are images. It lacks what cannot be rendered.
    forms: dict[tuple[str, bool], Form]
    repeats_roles: bool
    shows_tools: bool
    shows_calls: bool
    calls_in_json_tags: bool  # as <tool_call>{...}</tool_call>


class _Trials:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.forms: dict[tuple[str, bool], Form] = {}
        self.last_error: Exception | None = None
        # Without and with an image.
        self.cases = (False, True) if template.placeholder else (False,)

    def turn(self, message: Message) -> tuple[Message, Form]:
        return message, self.forms.get((message.role, False), "string")

    def run(self, turns: Sequence[tuple[Message, Form]], tools: Sequence[Any] = ()) -> str:
        try:
            return self.template.run(turns, tools)
        except Exception as error:  # a template can raise whatever Python can
            self.last_error = error
            return ""

    def learn(self, role: str, before: list[Message], after: list[Message]) -> None:
        """Finds the forms in which a message of `role` is rendered whole between the others."""
        texts = (sentinel(1), sentinel(2))
        for has_image in self.cases:
            parts = (texts[0], ImagePart(b""), texts[1]) if has_image else texts
            extras = {"tool_call_id": "call00001"} if role == "tool" else {}
            message = Message(role.removeprefix("first "), parts, extras=extras)
            for form in get_args(Form):
                shown = self.run([*map(self.turn, before), (message, form), *map(self.turn, after)])
                if self._is_whole(shown, texts, has_image):
                    self.forms[role, has_image] = form
                    break

    def _is_whole(self, shown: str, texts: tuple[str, ...], has_image: bool) -> bool:
        # The list was printed as Python data.
        dumped = re.search(rf"""text["']: ?["']{texts[0]}""", shown)
        num_images = self.template.count_images(shown)
        return all(text in shown for text in texts) and not dumped and num_images == has_image


def probe(template: Template) -> Abilities:
    trials = _Trials(template)
    trials.learn("user", [], [])
    for has_image in trials.cases:
        if ("user", has_image) not in trials.forms:
            what = f"an image as {template.placeholder}" if has_image else "a user's text"
            why = f" ({brief(trials.last_error)})" if trials.last_error else ""
            raise ConfigError(
                f"The chat template cannot show {what}{why}; give one that does with "
                "--chat-template."
            )

    user, assistant = Message("user", (sentinel(3),)), Message("assistant", ("Hello.",))
    caller = Message("assistant", (), tool_calls=(ToolCall("call00001", sentinel(4), {"x": 1}),))
    trials.learn("assistant", [user], [user])
    trials.learn(FIRST_SYSTEM, [], [user])
    trials.learn("system", [user, assistant], [user])
    trials.learn("tool", [user, caller], [])

    def show(*messages: Message, tools: Sequence[Any] = ()) -> str:
        return trials.run([trials.turn(message) for message in messages], tools)

    function = {"name": sentinel(5), "description": "", "parameters": {"properties": {}}}
    with_call, with_two = show(user, caller, user), show(user, replace(user, parts=(sentinel(6),)))
    return Abilities(
        trials.forms,
        repeats_roles=sentinel(3) in with_two and sentinel(6) in with_two,
        shows_tools=sentinel(5) in show(user, tools=[{"type": "function", "function": function}]),
        shows_calls=sentinel(4) in with_call,
        calls_in_json_tags=bool(re.search(rf'<tool_call>\s*{{"name": "{sentinel(4)}', with_call)),
    )
