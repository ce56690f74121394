"""Tells running headers and page numbers from the headers and footers that say something."""

import re
from dataclasses import dataclass, field

MARGINS = {"page_header", "page_footer"}

_PAGE = r"(?:page|seite|p[aá]gina|side|sida|sivu|strona|страница):? |(?:p|pg|p[aá]g|str)\. ?"
_TOTAL = r" ?(?:/|of|von|de|sur|di|van|av|af|z|из) ?\d{1,4}"
_LABELLED = re.compile(rf"\b(?:{_PAGE})(?P<number>\d{{1,4}})(?P<total>{_TOTAL})?\b", re.IGNORECASE)
_DECORATED = re.compile(r"[-\u2013\u2014] ?\d{1,4} ?[-\u2013\u2014]|第 ?\d{1,4} ?[页頁]")
_BARE = re.compile(rf"(?P<number>[1-9]\d{{0,3}})(?:{_TOTAL})?")
_ROMAN = ("i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x", "xi", "xii")


@dataclass
class Margins:
    """Remembers the headers and footers of one output. When in doubt, it calls one new."""

    _seen: set[str] = field(default_factory=set)
    _offsets: set[int] = field(default_factory=set)  # pages that may lie before the printed page 1

    def is_new(self, text: str, page: int) -> bool:
        text = " ".join(text.split())
        if self._is_page_number(text, page):
            return False
        running_text = _without_page_number(text, page)
        if running_text in self._seen:
            return False
        self._seen.add(running_text)
        return True

    def _is_page_number(self, text: str, page: int) -> bool:
        """A bare number may be an invoice's or a total, so it has to count the pages."""
        if _LABELLED.fullmatch(text) or _DECORATED.fullmatch(text):
            return True
        if text in _ROMAN:
            return _ROMAN.index(text) + 1 == page
        if not (bare := _BARE.fullmatch(text)):
            return False
        offset = page - int(bare["number"])
        if offset == 0 or offset in self._offsets:
            return True
        if offset > 0:
            self._offsets.add(offset)
        return False


def _without_page_number(text: str, page: int) -> str:
    """Takes "Page 2" out of a running header, but leaves "see page 40" in."""

    def replacement(found: re.Match[str]) -> str:
        is_own = found["total"] or int(found["number"]) == page
        return "" if is_own else found[0]

    return _LABELLED.sub(replacement, text)
