"""Finds a chat template, and runs it in Jinja's sandbox the way transformers does."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from typing import Literal

from foveal.config.transformers_internals import render_chat
from foveal.errors import ConfigError
from foveal.protocol.chat import Message, Part

# The forms of a message's content. In "joined parts", adjacent texts are one part.
Form = Literal["parts", "string", "joined parts"]
Turns = Sequence[tuple[Message, Form]]


def read_bundled(name: str) -> str:
    return (files("foveal.chat_templates") / f"{name}.jinja").read_text("utf-8")


def find_source(override: str | None, shipped: str | Mapping[str, str] | None, family: str) -> str:
    """Returns the user's template, or else the checkpoint's, or else the family's bundled one."""
    if override is None:
        source = shipped.get("default") if isinstance(shipped, Mapping) else shipped
        return source or read_bundled(family)
    if "{{" in override or "{%" in override:
        return override
    try:
        return Path(override).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"--chat-template {override} cannot be read; give a UTF-8 Jinja file, or leave it out "
            "for the checkpoint's own."
        ) from error


def join_texts(parts: Iterable[Part], separator: str) -> tuple[Part, ...]:
    """Returns the parts with each run of texts as one."""
    joined: list[Part] = []
    for are_texts, run in groupby(parts, lambda part: isinstance(part, str)):
        if are_texts:
            joined.append(separator.join(map(str, run)))
        else:
            joined.extend(run)
    return tuple(joined)


@dataclass(frozen=True)
class Template:
    """A chat template's source, and what it is rendered with."""

    source: str
    variables: Mapping[str, object]  # bos_token and the like
    placeholder: str | None  # the token that stands for an image; None if the model takes none
    image_text: str = "{}"  # the text around the placeholder
    takes_tools_in_message: bool = False  # as the `tools` of a first, empty system message

    def count_images(self, text: str) -> int:
        return text.count(self.placeholder) if self.placeholder else 0

    def run(
        self, turns: Turns, tools: Sequence[Mapping[str, object]] = (), **kwargs: object
    ) -> str:
        """Renders the messages, each in its form. `kwargs` are more variables for the template."""
        messages = [self._as_dict(message, form) for message, form in turns]
        if tools and self.takes_tools_in_message:
            messages.insert(0, {"role": "system", "content": "", "tools": list(tools)})
        fixed = {
            "tools": list(tools) or None,
            "image_text": self.image_text.format(self.placeholder),  # for the bundled templates
        }
        variables = {"add_generation_prompt": True, **self.variables, **kwargs}
        return render_chat(self.source, messages, dict(**fixed, **variables))

    def _as_dict(self, message: Message, form: Form) -> dict[str, object]:
        parts = message.parts or ("",)  # templates index the first part without a check
        if form == "joined parts":
            parts = join_texts(parts, "\n")
        fields: dict[str, object] = {"role": message.role, **message.extras}
        if "reasoning_content" in fields:  # templates know it by either name
            fields["reasoning"] = fields["reasoning_content"]
        if form == "string":
            image = self.image_text.format(self.placeholder).strip()
            fields["content"] = "\n".join(p if isinstance(p, str) else image for p in parts)
        else:
            fields["content"] = [
                {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"}
                for p in parts
            ]
        if message.tool_calls:
            fields["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in message.tool_calls
            ]
        return fields
