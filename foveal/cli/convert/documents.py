"""Turns what a model wrote about each page into Markdown, HTML or Docling's JSON."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from docling_core.types.doc import DoclingDocument

_FENCED = re.compile(r"```(?:markdown|md)\n(.*?)(?:\n```)?", re.DOTALL)
_PLACE = r"(?:<loc_\d+>){4}"


class Section(NamedTuple):
    text: str  # DocTags or Markdown
    mark: str | None = None  # tells the reader what is missing here


def render(sections: Iterable[Section], form: str, name: str) -> Iterator[str]:
    """Yields the document in pieces. Only JSON needs all of its pages at once."""
    sections = map(_made_readable, sections)
    return _RENDERERS[form](sections if form == "json" else _with_new_margins(sections), name)


def is_readable(text: str) -> bool:
    try:
        if _is_doctags(text):
            _load([Section(text)], "")
    except (LookupError, ValueError, AttributeError, TypeError):  # Docling trusts its input
        return False
    return True


def _made_readable(section: Section) -> Section:
    """Keeps at least the words of DocTags that Docling cannot read."""
    if is_readable(section.text):
        return section
    words = " ".join(re.sub(r"</?\w+>", " ", section.text).split())
    return Section(f"<doctag>{_paragraph(words)}</doctag>", section.mark)


def _with_new_margins(sections: Iterable[Section]) -> Iterator[Section]:
    """Shows each header and footer once. Docling drops them all, and with them many a title."""
    seen = {""}

    def show(found: re.Match[str]) -> str:
        is_new = (letters := "".join(filter(str.isalpha, found[3]))) not in seen
        seen.add(letters)
        return f"<text>{found[2]}{found[3]}</text>" if is_new else ""

    for text, mark in sections:
        yield Section(
            re.sub(rf"(?s)<(page_header|page_footer)>({_PLACE})(.*?)</\1>", show, text), mark
        )


def _is_doctags(text: str) -> bool:
    return bool(re.match(rf"\s*(<doctag>|(<\w+>)+{_PLACE})", text))


def _as_doctags(section: Section) -> str:
    """Keeps text that is outside any element or in one that was cut, which Docling would drop."""
    text = re.sub(r"</?doctag>", "", section.text).strip()
    if not _is_doctags(section.text):
        text = _paragraph(text) if text else ""
    elif not re.search(r"</\w+>$|<page_break>$", text):
        begun = [*re.finditer(rf"<(\w+)>{_PLACE}", text)]
        if begun and (closer := f"</{begun[-1][1]}>") not in text[begun[-1].end() :]:
            text += closer
        for kind in ("ordered_list", "unordered_list"):
            text += f"</{kind}>" * (text.count(f"<{kind}>") > text.count(f"</{kind}>"))
    return f"<doctag>{text}{_paragraph(section.mark) if section.mark else ''}</doctag>"


def _paragraph(text: str) -> str:
    return f"<text><loc_0><loc_0><loc_500><loc_500>{text}</text>"


def _load(sections: Iterable[Section], name: str) -> "DoclingDocument":
    from docling_core.types.doc import DoclingDocument, DocTagsDocument, DocTagsPage

    pages = [DocTagsPage(tokens=_as_doctags(section)) for section in sections]
    return DoclingDocument.load_from_doctags(DocTagsDocument(pages=pages), document_name=name)


def _markdown(sections: Iterable[Section], name: str) -> Iterator[str]:
    gap = ""
    for section in sections:
        if _is_doctags(text := section.text.strip()):
            text = _load([Section(text)], name).export_to_markdown()
        elif fenced := _FENCED.fullmatch(text):
            text = fenced[1]
        for block in filter(None, [text, section.mark and f"> **{section.mark}**"]):
            yield f"{gap}{block}\n"
            gap = "\n"


def _html(sections: Iterable[Section], name: str) -> Iterator[str]:
    yield _load([], name).export_to_html().partition("<body>")[0] + "<body>"
    for section in sections:
        body = _load([section], name).export_to_html().partition("<body>")[2]
        yield body.rpartition("</body>")[0]
    yield "</body>\n</html>\n"


def _json(sections: Iterable[Section], name: str) -> Iterator[str]:
    yield json.dumps(_load(sections, name).export_to_dict(), ensure_ascii=False) + "\n"


_RENDERERS: dict[str, Callable[[Iterable[Section], str], Iterator[str]]] = {
    "markdown": _markdown,
    "html": _html,
    "json": _json,
}
