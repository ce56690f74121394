"""Words a question for the model. docs/decisions.md has the measurements that chose the words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from string import ascii_uppercase
from typing import NamedTuple

from foveal.errors import RequestError, quoted
from foveal.protocol.chat import Part
from foveal.protocol.decisions import MAX_OPTIONS, Odds, PosedQuestion
from foveal.utils import validation


class Option(NamedTuple):
    value: str | bool
    description: str = ""

    @property
    def text(self) -> str:
        return str(self.value).lower() if isinstance(self.value, bool) else self.value.strip()

    @property
    def line(self) -> str:
        return f"{self.text}: {self.description}" if self.description else self.text


@dataclass(frozen=True)
class Decision:
    """The Python API's answer to a Question."""

    choice: str | bool  # the likeliest
    probabilities: dict[str | bool, float]  # of each choice, or of True and False
    confidence: float
    score: float  # the expected index among the choices, or the probability of True


@dataclass(frozen=True)
class Question:
    """The Python API's question, which is answered with yes or no unless it has choices."""

    text: str
    choices: Sequence[str] | Mapping[str, str] | None = None  # a mapping has their descriptions

    def pose(self, param: str) -> PosedQuestion:
        text = validation.string(self.text, f"{param}.text")
        if self.choices is None:
            return pose_predicate([text], param)
        where = f"{param}.choices"
        if isinstance(self.choices, Mapping):
            pairs = list(self.choices.items())
        else:
            pairs = [(choice, "") for choice, _ in validation.items(self.choices, where)]
        options = [Option(*(validation.string(one, where) for one in pair)) for pair in pairs]
        return pose_choice([text], options, param, where)

    def decide(self, odds: Odds) -> Decision:
        choices: list[str | bool] = [True, False] if self.choices is None else [*self.choices]
        return Decision(
            choice=choices[odds.best],
            probabilities=dict(zip(choices, odds.probabilities, strict=True)),
            confidence=odds.confidence,
            score=odds.probabilities[0] if self.choices is None else odds.expected_index,
        )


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
    """Asks for one of the options, by its letter."""
    check_options(options, options_param)
    letters = _list_letters(len(options))
    lines = [f"{letter}. {option.line}" for letter, option in zip(letters, options, strict=True)]
    return pose(instructions, ["Choices:", *lines, "Answer with the letter."], letters, param)


def pose(
    instructions: Sequence[Part], lines: Sequence[str], labels: Sequence[str], param: str
) -> PosedQuestion:
    """Puts the lines under the instructions, and lists the ways in which each label is written."""
    parts = list(instructions)
    if parts and isinstance(parts[-1], str):
        lines = [str(parts.pop()).rstrip(), *lines]
    parts.append("\n".join(lines))
    return PosedQuestion(tuple(parts), tuple(map(_spell, labels)), param)


def _spell(label: str) -> tuple[str, ...]:
    words = dict.fromkeys([label, label[:1].upper() + label[1:]])
    return tuple(opening + word for word in words for opening in ("", " ", "Answer: ", " Answer: "))


def _list_letters(count: int) -> list[str]:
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
