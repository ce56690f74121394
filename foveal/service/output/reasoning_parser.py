"""Separates a model's reasoning from its answer as the text arrives."""

from typing import Literal

from foveal.protocol.markers import THINK, ReasoningFormat
from foveal.service.output.partial_match import split_partial_match


class ReasoningParser:
    """Recognises reasoning only at the text's start, and drops the newlines around its tags."""

    def __init__(self, has_begun: bool, tags: ReasoningFormat = THINK) -> None:
        """`has_begun` is true if the template has already written the opening tag."""
        self.stage: Literal["undecided", "reasoning", "answering"]
        self.stage = "reasoning" if has_begun else "undecided"
        self._held = ""
        self._is_after_tag = has_begun
        self._tags, self._answer = tags, _AnswerUnwrapper(tags)

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the reasoning and the answer text that can now be sent."""
        reasoning, answer = self._split(text, is_last)
        return reasoning, self._answer.feed(answer, is_last)

    def _split(self, text: str, is_last: bool) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        if self.stage == "undecided":
            if text.lstrip().startswith(self._tags.start):
                text = text.partition(self._tags.start)[2]
                self.stage, self._is_after_tag = "reasoning", True
            elif self._tags.start.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            else:
                self.stage = "answering"
        text = self._trim(text)
        if self.stage == "answering":
            return "", text

        reasoning, end, answer = text.partition(self._tags.end)
        if end:
            self.stage, self._is_after_tag = "answering", True
            return reasoning.rstrip("\n"), self._trim(answer)
        if not is_last:
            reasoning = split_partial_match(text, [self._tags.end])[0].rstrip("\n")
            self._held = text[len(reasoning) :]
        return reasoning, ""

    def _trim(self, text: str) -> str:
        if self._is_after_tag:
            text = text.lstrip("\n")
            self._is_after_tag = not text
        return text


class _AnswerUnwrapper:
    """Removes the format's tags from the two ends of an answer that begins with one."""

    def __init__(self, tags: ReasoningFormat) -> None:
        self._start, self._end = tags.answer_start, tags.answer_end
        self._held = ""

    def feed(self, text: str, is_last: bool) -> str:
        text, self._held = self._held + text, ""
        if self._start:
            if text.lstrip().startswith(self._start):
                text = text.partition(self._start)[2]
            elif self._start.startswith(text.lstrip()) and not is_last:
                self._held = text
                return ""
            else:
                self._end = ""
            self._start = ""
        if is_last:
            return text.removesuffix(self._end)
        text, self._held = split_partial_match(text, [self._end])
        return text
