"""An answer's text as it arrives, for readers that are written as if all of it were there.

A reader is a generator. It calls these methods with `yield from`, and they pause it until enough
text has come. So a format is read from top to bottom, and each character is read only once.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import Literal, TypeVar

from foveal.utils.partial_match import split_partial_match

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Write = Callable[[str], None]
# The model has ended the answer, or a limit has cut it short.
AnswerEnd = Literal["whole", "cut"]

_BLANKS = re.compile(r"\s*")
_EXCERPT_CHARS = 60


class MalformedCallError(Exception):
    """What was being read is no valid call. The message says what was expected."""


class TextStream:
    """Holds the text that has come and is still unread."""

    def __init__(self) -> None:
        self.end: AnswerEnd | None = None
        self.has_run_out = False  # a reader has wanted more than the answer has
        self._text = ""
        self._at = 0
        self._since_mark: list[str] | None = None

    def append(self, text: str, end: AnswerEnd | None) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self.end = end

    def peek(self) -> Reading[str]:
        """Returns the next character, or nothing at the answer's end."""
        while self._at == len(self._text) and (yield from self._wait()):
            pass
        return self._text[self._at : self._at + 1]

    def take(self, length: int) -> str:
        """Removes and returns characters that have already been seen."""
        taken = self._text[self._at : self._at + length]
        self._at += len(taken)
        if self._since_mark is not None:
            self._since_mark.append(taken)
        return taken

    def starts_with(self, *words: str) -> Reading[bool]:
        while not self._text.startswith(words, self._at):
            may_come = any(word.startswith(self._ahead(len(word))) for word in words)
            if not (may_come and (yield from self._wait())):
                return False
        return True

    def skip(self, word: str) -> Reading[bool]:
        """Takes a word if it comes next, and says whether it did."""
        is_next = yield from self.starts_with(word)
        if is_next:
            self.take(len(word))
        return is_next

    def expect(self, word: str) -> Reading[None]:
        """Takes a word, and any blanks before it."""
        yield from self.take_blanks()
        if not (yield from self.skip(word)):
            raise self.unexpected(word)

    def expect_unless_over(self, word: str) -> Reading[None]:
        """Takes a call's closing marker, which a model that stops there may leave out."""
        yield from self.take_blanks()
        is_over = not (yield from self.peek()) and self.end == "whole"
        if not is_over:
            yield from self.expect(word)

    def take_blanks(self) -> Reading[str]:
        return (yield from self.take_run(_BLANKS))

    def take_run(self, characters: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.pass_run(characters, parts.append)
        return "".join(parts)

    def pass_run(self, characters: re.Pattern[str], write: Write) -> Reading[None]:
        """Passes on a run of characters as they come. The pattern is a class and a star."""
        while True:
            match = characters.match(self._text, self._at)
            assert match
            write(self.take(len(match[0])))
            if self._at < len(self._text) or not (yield from self._wait()):
                return

    def pass_until(self, words: tuple[str, ...], write: Write) -> Reading[str]:
        """Passes text on up to any of the words, and returns that one, which is still to be taken.

        At the answer's end it returns nothing, and leaves what might have become one of them.
        """
        while True:
            match = _any_of(words).search(self._text, self._at)
            if match:
                write(self.take(match.start() - self._at))
                return match[0]
            safe, _ = split_partial_match(self._text[self._at :], words)
            write(self.take(len(safe)))
            if not (yield from self._wait()):
                return ""

    def pass_rest(self, write: Write) -> Reading[None]:
        while (yield from self.peek()):
            write(self.take(len(self._text)))

    def mark(self) -> None:
        """Notes this place, so that `rewind` can return to it."""
        self._since_mark = []

    def unmark(self) -> None:
        self._since_mark = None

    def rewind(self) -> None:
        assert self._since_mark is not None
        self.put_back("".join(self._since_mark))
        self._since_mark = None

    def put_back(self, text: str) -> None:
        self._text = text + self._text[self._at :]
        self._at = 0
        self.has_run_out = False

    def unexpected(self, wanted: str) -> MalformedCallError:
        found = self._ahead(_EXCERPT_CHARS)
        return MalformedCallError(
            f"{wanted} was due, and {repr(found) if found else 'nothing'} came"
        )

    def _ahead(self, length: int) -> str:
        return self._text[self._at : self._at + length]

    def _wait(self) -> Reading[bool]:
        """Pauses for more text, and says whether any could still come."""
        if self.end:
            self.has_run_out = True
            return False
        yield
        return True


@lru_cache(64)
def _any_of(words: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, words)))
