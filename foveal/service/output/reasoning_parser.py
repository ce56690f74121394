"""Separates a model's reasoning from its answer as the text arrives."""

from typing import Literal

from foveal.protocol.markers import THINK_END, THINK_START
from foveal.service.output.partial_match import split_partial_match


class ReasoningParser:
    """Recognises reasoning only at the text's start, and drops the newlines around its tags."""

    def __init__(self, has_begun: bool) -> None:
        """`has_begun` is true if the template has already written the opening tag."""
        self.stage: Literal["undecided", "reasoning", "answering"]
        self.stage = "reasoning" if has_begun else "undecided"
        self._held = ""
        self._is_after_tag = has_begun

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the reasoning and the answer text that can now be sent."""
        text, self._held = self._held + text, ""
        if self.stage == "undecided":
            if text.lstrip().startswith(THINK_START):
                text = text.partition(THINK_START)[2]
                self.stage, self._is_after_tag = "reasoning", True
            elif THINK_START.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            else:
                self.stage = "answering"
        text = self._trim(text)
        if self.stage == "answering":
            return "", text

        reasoning, end, answer = text.partition(THINK_END)
        if end:
            self.stage, self._is_after_tag = "answering", True
            return reasoning.rstrip("\n"), self._trim(answer)
        if not is_last:
            reasoning = split_partial_match(text, [THINK_END])[0].rstrip("\n")
            self._held = text[len(reasoning) :]
        return reasoning, ""

    def _trim(self, text: str) -> str:
        if self._is_after_tag:
            text = text.lstrip("\n")
            self._is_after_tag = not text
        return text
