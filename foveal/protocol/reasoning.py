"""The tags that models think in, and the levels of effort that a caller may ask for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORT_LEVELS: tuple[str, ...] = get_args(Effort)

# Whether the model may still reason after a prompt, or has already begun to.
ReasoningState = Literal["never", "maybe", "begun"]


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    gap: str = ""  # what the model writes between `end` and its answer
    answer_start: str = ""  # the tags around the answer, if it has its own
    answer_end: str = ""

    def find_state(self, prompt: str) -> ReasoningState:
        """Reads from the end of a prompt that begins a new turn."""
        trimmed = prompt.rstrip()
        if trimmed.endswith(self.end):
            return "never"
        return "begun" if trimmed.endswith(self.start) else "maybe"


THINK = ReasoningFormat("<think>", "</think>", gap="\n\n")
THINK_AND_ANSWER = ReasoningFormat(
    "<think>", "</think>", answer_start="<answer>", answer_end="</answer>"
)

# In the order in which they are looked for, and by the names that `--reasoning-parser` leads to.
REASONING_FORMATS = {
    "gemma": ReasoningFormat("<|channel>thought", "<channel|>"),
    "think": THINK,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}


def find_reasoning_format(
    response_template: Mapping[str, Any] | None, chat_template: str, added_tokens: Collection[str]
) -> ReasoningFormat | None:
    """Returns the tags that a model thinks in, if its chat template or vocabulary has any."""
    candidates = [*_described_formats(response_template or {}), *REASONING_FORMATS.values()]
    for tags in candidates:
        if tags.end in chat_template or tags.end in added_tokens:
            has_answer_tags = tags == THINK and THINK_AND_ANSWER.answer_start in added_tokens
            return THINK_AND_ANSWER if has_answer_tags else tags
    return None


def _described_formats(response_template: Mapping[str, Any]) -> list[ReasoningFormat]:
    """Returns the tags that a response template names, apart from THINK, whose gap it lacks."""
    formats = []
    for name in ("thinking", "reasoning_content"):
        field = response_template.get("fields", {}).get(name, {})
        start = field.get("open")
        end = field.get("close")
        if isinstance(start, str) and isinstance(end, str) and end.strip() != THINK.end:
            formats.append(ReasoningFormat(start.strip(), end.strip()))
    return formats


def nearest_effort(level: str | None, accepted: Collection[str]) -> str | None:
    """Returns the level to give a template that accepts only some: the nearest, or the higher one.

    `none` is never traded for a level that thinks, nor the reverse. A template that lacks `none`
    gets no level, as `enable_thinking` and the thinking budget turn its thinking off. One that
    accepts no level that thinks gets the level as it is, so that the request is refused.
    """
    if level is None or level in accepted:
        return level
    if level == "none":
        return None
    rank = EFFORT_LEVELS.index
    highest_first = [
        name for name in reversed(EFFORT_LEVELS) if name in accepted and name != "none"
    ]
    return min(highest_first, key=lambda name: abs(rank(name) - rank(level)), default=level)
