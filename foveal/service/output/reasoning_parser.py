"""Separates a model's reasoning from its answer as the text arrives."""

from typing import Literal

from foveal.protocol.reasoning import THINK, ReasoningFormat
from foveal.utils.partial_match import OpeningTag, TagFinder, split_partial_match


class ReasoningParser:
    """Recognises reasoning only at the text's start, and drops the newlines around its tags."""

    def __init__(self, has_begun: bool, tags: ReasoningFormat = THINK) -> None:
        """`has_begun` is true if the template has already written the opening tag."""
        self.stage: Literal["undecided", "reasoning", "answering"]
        self.stage = "reasoning" if has_begun else "undecided"
        self._is_after_tag = has_begun
        self._start = OpeningTag(tags.start)
        self._end = TagFinder(tags.end, blanks="\n")
        self._answer = _AnswerUnwrapper(tags) if tags.answer_start else None

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the reasoning and the answer text that can now be sent."""
        reasoning, answer = self._split(text, is_last)
        if self._answer:
            answer = self._answer.feed(answer, is_last)
        return reasoning, answer

    def _split(self, text: str, is_last: bool) -> tuple[str, str]:
        if self.stage == "undecided":
            text = self._start.feed(text, is_last)
            if self._start.is_found is None:
                return "", ""
            self.stage = "reasoning" if self._start.is_found else "answering"
            self._is_after_tag = self._start.is_found
        text = self._trim(text)
        if self.stage == "answering":
            return "", text

        reasoning, answer = self._end.feed(text)
        if answer is not None:
            self.stage = "answering"
            self._is_after_tag = True
            return reasoning, self._trim(answer)
        if is_last:
            reasoning += self._end.release()
        return reasoning, ""

    def _trim(self, text: str) -> str:
        if self._is_after_tag:
            text = text.lstrip("\n")
            self._is_after_tag = not text
        return text


class _AnswerUnwrapper:
    """Removes the format's tags from the two ends of an answer that begins with one."""

    def __init__(self, tags: ReasoningFormat) -> None:
        self._start = OpeningTag(tags.answer_start)
        self._end = tags.answer_end
        self._held = ""

    def feed(self, text: str, is_last: bool) -> str:
        text = self._held + self._start.feed(text, is_last)
        if not self._start.is_found:
            return text
        if is_last:
            return text.removesuffix(self._end)
        text, self._held = split_partial_match(text, [self._end])
        return text
