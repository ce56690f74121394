"""Words a question for the model. docs/decisions.md has the measurements that chose the words."""

from collections.abc import Sequence
from itertools import product
from string import ascii_uppercase
from typing import NamedTuple

from foveal.errors import RequestError, quoted
from foveal.protocol.chat import Part
from foveal.protocol.decisions import MAX_OPTIONS, PosedQuestion
from foveal.utils import validation

_MAX_LETTERED = 4  # options, past which a small model loses track of their letters


class Option(NamedTuple):
    value: str | bool
    description: str = ""

    @property
    def text(self) -> str:
        return str(self.value).lower() if isinstance(self.value, bool) else self.value.strip()

    @property
    def line(self) -> str:
        return f"{self.text}: {self.description}" if self.description else self.text


def read_option_value(value: object, param: str) -> str | bool:
    if isinstance(value, bool):
        return value
    if not isinstance(value, str):
        raise validation.wrong(value, "a string, true or false", param)
    return validation.string(value, param)


def pose_predicate(
    instructions: Sequence[Part], param: str, if_yes: str = "", if_no: str = ""
) -> PosedQuestion:
    """Asks for yes or no, which are the options in that order."""
    options = [Option("yes", if_yes), Option("no", if_no)]
    lines = [option.line for option in options if option.description]
    return pose(instructions, [*lines, "Answer yes or no."], ["yes", "no"], param)


def pose_choice(
    instructions: Sequence[Part], options: Sequence[Option], param: str, options_param: str
) -> PosedQuestion:
    """Asks for one of the options: by its letter if there are few, and otherwise by its words."""
    check_options(options, options_param)
    texts = [option.text for option in options]
    are_distinct = all(texts) and len({text.casefold() for text in texts}) == len(texts)
    if len(options) > _MAX_LETTERED and are_distinct:
        return pose_by_word(instructions, options, param)
    return pose_by_letter(instructions, options, param)


def pose_by_letter(
    instructions: Sequence[Part], options: Sequence[Option], param: str
) -> PosedQuestion:
    letters = list_letters(len(options))
    lines = [f"{letter}. {option.line}" for letter, option in zip(letters, options, strict=True)]
    return pose(instructions, ["Choices:", *lines, "Answer with the letter."], letters, param)


def pose_by_word(
    instructions: Sequence[Part], options: Sequence[Option], param: str
) -> PosedQuestion:
    """Lists the options before the question, which a small model answers much better."""
    texts = [option.text for option in options]
    if any(option.description or "," in option.text for option in options):
        listed = "".join(f"\n- {option.line}" for option in options)
    else:
        listed = f" {', '.join(texts)}."
    heading = f"Possible answers:{listed}\n"
    parts = list(instructions)
    if parts and isinstance(parts[0], str):
        heading += str(parts.pop(0))
    return pose([heading, *parts], ["Answer briefly."], texts, param, openings=("A ", "The "))


def pose(
    instructions: Sequence[Part],
    lines: Sequence[str],
    labels: Sequence[str],
    param: str,
    openings: Sequence[str] = ("Answer: ",),
) -> PosedQuestion:
    """Puts the lines under the instructions, and lists the ways in which each label is written."""
    parts = list(instructions)
    if parts and isinstance(parts[-1], str):
        lines = [str(parts.pop()).rstrip(), *lines]
    parts.append("\n".join(lines))
    return PosedQuestion(tuple(parts), tuple(_spell(label, openings) for label in labels), param)


def _spell(label: str, openings: Sequence[str]) -> tuple[str, ...]:
    """Returns a label in each case and after each opening, with and without a space first."""
    forms = [label, label[:1].upper() + label[1:]]
    if len(label) > 2:  # The letter "A" is not "a".
        forms += [label.lower(), label.capitalize()]
    texts = dict.fromkeys(opening + form for opening in ("", *openings) for form in forms)
    return tuple(space + text for text in texts for space in ("", " "))


def list_letters(count: int) -> list[str]:
    """Returns labels of one length, so that none begins another."""
    length = 1 if count <= len(ascii_uppercase) else 2
    return ["".join(letters) for letters in product(ascii_uppercase, repeat=length)][:count]


def check_options(options: Sequence[Option], param: str) -> None:
    values = [option.value for option in options]
    if not 2 <= len(values) <= MAX_OPTIONS:
        fault = f"must have 2 to {MAX_OPTIONS} options."
    elif len(set(values)) < len(values):
        repeated = next(value for value in values if values.count(value) > 1)
        fault = f"has {quoted(str(repeated))} twice. Give each option once."
    elif not all(option.line for option in options):
        fault = "has an option with no text."
    else:
        return
    raise RequestError(fault, param=param, code="invalid_value")
