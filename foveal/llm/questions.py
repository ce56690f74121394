"""The questions and answers of `decide`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foveal.protocol.decisions import Distribution, PosedQuestion
from foveal.protocol.questions import Option, pose_choice, pose_predicate, read_option_value
from foveal.utils import validation


@dataclass(frozen=True)
class Decision:
    """The answer to a Question."""

    choice: str | bool  # the likeliest
    probabilities: dict[str | bool, float]  # of each choice, or of True and False
    confidence: float
    score: float  # the expected index among the choices, or the probability of True


@dataclass(frozen=True)
class Question:
    """A question, which is answered with yes or no unless it has choices."""

    text: str
    choices: Sequence[str | bool] | Mapping[Any, str | None] | None = None  # or their descriptions

    def pose(self, param: str) -> PosedQuestion:
        text = validation.string(self.text, f"{param}.text")
        if self.choices is None:
            return pose_predicate([text], param)
        where = f"{param}.choices"
        descriptions = self.choices if isinstance(self.choices, Mapping) else {}
        options = []
        for value, place in validation.items([*descriptions] or self.choices, where):
            value = read_option_value(value, place)
            options.append(Option(value, validation.string(descriptions.get(value) or "", place)))
        return pose_choice([text], options, param, where)

    def decide(self, distribution: Distribution) -> Decision:
        choices: list[str | bool] = [True, False] if self.choices is None else [*self.choices]
        return Decision(
            choice=choices[distribution.best],
            probabilities=dict(zip(choices, distribution.probabilities, strict=True)),
            confidence=distribution.confidence,
            score=distribution.probabilities[0]
            if self.choices is None
            else distribution.expected_index,
        )
