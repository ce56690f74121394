"""Finds the words that a model wrote and that a reader of the output would not see."""

import re
from collections import Counter
from collections.abc import Iterable
from html.parser import HTMLParser

from markdown_it import MarkdownIt

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han have no spaces, so each character is a word.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# So is each symbol beyond ASCII, such as a tick or a currency.
_WORD = re.compile(rf"[^\W_{UNSPACED}]+|[^\s\x00-\x7f]")
_PIECE = re.compile(rf"[^\s{UNSPACED}]+\s*|\S\s*")
_MARKDOWN = MarkdownIt("js-default", {"html": True})


def find_missing(runs: list[str], output: Iterable[str]) -> list[str]:
    """Returns what the output lacks of each run of text. A word counts as often as it occurs."""
    deficit = _count(runs) - _count(output)
    if not deficit:
        return []
    # Runs that are lost whole go first, or an intact run would claim the words that they share.
    lost_whole = set()
    for index, run in enumerate(runs):
        words = _count([run])
        if words and words <= deficit:
            lost_whole.add(index)
            deficit.subtract(words)
    missing = [
        run if index in lost_whole else _take_pieces(run, deficit) for index, run in enumerate(runs)
    ]
    return [text.strip() for text in missing if text]


def shown_by_html(html: str) -> str:
    parser = _ShownText()
    parser.feed(html)
    parser.close()
    return " ".join(parser.pieces)


def shown_by_markdown(markdown: str) -> str:
    return shown_by_html(_MARKDOWN.render(markdown))


def close_fence(markdown: str) -> str:
    """Ends a block of code that a cut answer left open, and that would take in all that follows."""
    *_, last = _MARKDOWN.parse(f"{markdown}\n\nafter")
    return f"{markdown}\n{last.markup}" if last.type == "fence" else markdown


def texts_in_json(value: object) -> list[str]:
    """Returns the texts of the items and cells in Docling's JSON."""
    if isinstance(value, list):
        return [text for item in value for text in texts_in_json(item)]
    if not isinstance(value, dict):
        return []
    nested = [item for key, item in value.items() if key != "grid"]  # which repeats the cells
    return [value.get("text", ""), *texts_in_json(nested)]


def _count(texts: Iterable[str]) -> Counter[str]:
    return Counter(word for text in texts for word in _WORD.findall(text))


def _take_pieces(run: str, deficit: Counter[str]) -> str:
    """Returns the pieces of a run, such as "<0.5", that have a missing word, and counts them in."""
    pieces = []
    for piece in _PIECE.findall(run):
        words = _count([piece])
        if any(deficit[word] > 0 for word in words):
            pieces.append(piece)
            deficit.subtract(words)
    return "".join(pieces)


class _ShownText(HTMLParser):
    """Collects a page's text, with the numbers that a browser gives to the items of lists."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._next_numbers: list[int | None] = []  # of each open list

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "ul":
            self._next_numbers.append(None)
        elif tag == "ol":
            start = dict(attrs).get("start") or ""
            self._next_numbers.append(int(start) if start.isdecimal() else 1)
        elif tag == "li" and self._next_numbers and self._next_numbers[-1] is not None:
            self.pieces.append(str(self._next_numbers[-1]))
            self._next_numbers[-1] += 1

    def handle_endtag(self, tag: str) -> None:
        if tag in ("ul", "ol") and self._next_numbers:
            self._next_numbers.pop()

    def handle_data(self, data: str) -> None:
        self.pieces.append(data)
