"""Tells running headers and page numbers from the headers and footers that say something."""

import re
from dataclasses import dataclass, field

MARGINS = {"page_header", "page_footer"}

_PAGE_WORD = r"(?:page|seite|p[aá]gina|sida|sivu|strona|страница):? "
# These are also a street, a side or a citation's page, so their number has to count the pages.
_DOUBTFUL_WORD = r"side:? |(?:p|pg|p[aá]g|str)\. ?"
_TOTAL = r"(?: ?(?:/|of|von|de|sur|di|van|av|af|z|из) ?\d{1,4})?"
_NUMBER = rf"(?P<number>[1-9]\d{{0,3}}){_TOTAL}"
_CERTAIN = re.compile(
    rf"{_PAGE_WORD}{_NUMBER}|[-\u2013\u2014] ?\d{{1,4}} ?[-\u2013\u2014]|第 ?\d{{1,4}} ?[页頁]",
    re.IGNORECASE,
)
_DOUBTFUL = re.compile(rf"(?:{_DOUBTFUL_WORD})?{_NUMBER}", re.IGNORECASE)
_WITHIN_TEXT = re.compile(rf"\b(?:{_PAGE_WORD}|{_DOUBTFUL_WORD}){_NUMBER}\b", re.IGNORECASE)
_ROMAN = ("i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x", "xi", "xii")
_MAX_FIRST_PAGE = 999  # of an extract. Larger numbers that count on are more likely invoices'.


@dataclass
class Margins:
    """Remembers the headers and footers of one output. When in doubt, it calls one new."""

    _in_force: set[str] = field(default_factory=set)  # those of the last page that had any
    _on_this_page: set[str] = field(default_factory=set)
    _offsets: set[int] = field(default_factory=set)  # between a page and its printed number

    def begin_page(self) -> None:
        self._in_force = self._on_this_page or self._in_force
        self._on_this_page = set()

    def is_new(self, text: str, page: int) -> bool:
        """Says whether a text has to be shown.

        One that comes back after another is new, or its page would read as the other's.
        """
        text = " ".join(text.split())
        if self._is_page_number(text, page):
            return False
        running_text = _without_page_number(text, page)
        is_repeat = running_text in self._in_force or running_text in self._on_this_page
        self._on_this_page.add(running_text)
        return not is_repeat

    def _is_page_number(self, text: str, page: int) -> bool:
        """Says so of a bare number only if it counts the pages, as it may be a total."""
        if _CERTAIN.fullmatch(text):
            return True
        if text in _ROMAN:
            return _ROMAN.index(text) + 1 == page
        found = _DOUBTFUL.fullmatch(text)
        if not found:
            return False
        number = int(found["number"])
        offset = page - number
        if offset == 0 or offset in self._offsets:
            return True
        if number <= _MAX_FIRST_PAGE:
            self._offsets.add(offset)
        return False


def _without_page_number(text: str, page: int) -> str:
    """Takes "Page 2" out of the running header of page 2, but leaves "see page 40" in."""
    return _WITHIN_TEXT.sub(lambda found: "" if int(found["number"]) == page else found[0], text)
