"""Turns what a model wrote about each page into Markdown, HTML or Docling's JSON.

Each page's output is read back, and any of the model's words that it lacks are appended to it.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from foveal.cli.convert import doctags, words
from foveal.cli.convert.builder import build
from foveal.cli.convert.doctags import Element
from foveal.cli.convert.margins import MARGINS, Margins
from foveal.cli.convert.markdown import escape_line, escape_page
from foveal.cli.convert.pages import Section

_FENCED = re.compile(r"```(?:markdown|md)\n(.*?)(?:\n```)?", re.DOTALL)
_LATEX_COMMENT = re.compile(r"(?<!\\)%")
_CHECKBOXES = {
    "checkbox_selected": "\N{BALLOT BOX WITH CHECK}",
    "checkbox_unselected": "\N{BALLOT BOX}",
}


@dataclass
class _Page:
    root: Element
    runs: list[str]  # all the text that the model wrote
    dropped: list[str] = field(default_factory=list)  # headers and footers, left out on purpose

    def find_missing(self, shown: list[str]) -> Element:
        """Returns a page with a paragraph for each text that the output lacks."""
        return _paragraphs(words.find_missing(self.runs, shown + self.dropped))


def render(sections: Iterable[Section], form: str, name: str) -> Iterator[str]:
    """Yields the document in pieces. Only JSON needs all of its pages at once."""
    return _RENDERERS[form](sections, name)


def _paragraphs(texts: Iterable[str]) -> Element:
    return Element("doctag", children=[Element("text", text) for text in texts if text])


def _read(section: Section) -> _Page:
    text = section.text.encode(errors="replace").decode()  # Docling refuses a lone surrogate
    return _Page(doctags.parse(text), doctags.text_runs(text))


def _read_for_display(section: Section, margins: Margins, page_number: int) -> _Page:
    """Reads a page, and makes text of the elements that Docling's Markdown and HTML would hide."""
    page = _read(section)
    margins.begin_page()
    for element in page.root.walk():
        if element.name == "key_value_region":
            element.name = "group"
            element.children = _pair_fields(element.children)
        elif element.name in MARGINS:
            element.name = "text"
            if not margins.is_new(element.text, page_number):
                page.dropped.append(element.text)
                element.text = ""
    return page


def _pair_fields(elements: list[Element]) -> list[Element]:
    """Moves each value into the text of the keys that link to it, as "key: value"."""
    values = {element.name: element for element in elements if element.name.startswith("value_")}
    moved: set[int] = set()
    for key in elements:
        if not key.name.startswith("key_"):
            continue
        names = [f"value_{number}" for number in key.links]
        linked = [values[name] for name in names if name in values]
        moved.update(map(id, linked))
        linked_text = ", ".join(value.text for value in linked if value.text)
        if linked_text:
            key.text = f"{key.text.removesuffix(':')}: {linked_text}"
    return [element for element in elements if id(element) not in moved]


def _markdown(sections: Iterable[Section], name: str) -> Iterator[str]:
    margins = Margins()
    gap = ""
    for position, section in enumerate(sections, 1):
        text = section.text.strip()
        if doctags.is_doctags(text):
            page = _read_for_display(section, margins, section.page or position)
            blocks = _markdown_blocks(page)
        elif fenced := _FENCED.fullmatch(text):
            blocks = [fenced[1]]
        else:
            blocks = [text]
        if section.mark:
            blocks.append(f"> **{escape_line(section.mark)}**")
        for block in filter(None, blocks):
            yield f"{gap}{block}\n"
            gap = "\n"


def _markdown_blocks(page: _Page) -> list[str]:
    # A renderer counts on from a list's first number, so "5. " and then "9. " need escapes.
    for escapes_numbers in (False, True):
        body = _export_markdown(page.root, escapes_numbers)
        missing = page.find_missing([words.shown_by_markdown(body)])
        if not missing.children:
            return [body]
    return [body, _export_markdown(missing, escapes_numbers=True)]


def _export_markdown(root: Element, escapes_numbers: bool) -> str:
    document = build([escape_page(root, escapes_numbers)], "page")
    return str(document.export_to_markdown(escape_html=False, escape_underscores=False))


def _html(sections: Iterable[Section], name: str) -> Iterator[str]:
    yield build([], name).export_to_html().rpartition("<body>")[0] + "<body>"
    margins = Margins()
    for position, section in enumerate(sections, 1):
        page = _read_for_display(section, margins, section.page or position)
        for element in page.root.walk():
            if element.name == "formula" and _LATEX_COMMENT.search(element.text):
                element.name = "code"  # MathML would end at the percent sign
            elif element.name in _CHECKBOXES:  # Docling's HTML would show the label alone
                element.text = f"{_CHECKBOXES[element.name]} {element.text}".rstrip()
        body = _export_html(page.root)
        yield body
        addition = page.find_missing([words.shown_by_html(body)])
        if section.mark:
            addition.children.append(Element("text", section.mark))
        if addition.children:
            yield _export_html(addition)
    yield "</body>\n</html>\n"


def _export_html(root: Element) -> str:
    whole: str = build([root], "page").export_to_html()
    return whole.partition("<body>")[2].rpartition("</body>")[0]


def _json(sections: Iterable[Section], name: str) -> Iterator[str]:
    document = build(map(_completed_for_json, sections), name)
    yield json.dumps(document.export_to_dict(), ensure_ascii=False) + "\n"


def _completed_for_json(section: Section) -> Element:
    page = _read(section)
    exported = build([page.root], "page").export_to_dict()
    page.root.children += page.find_missing(words.texts_in_json(exported)).children
    if section.mark:
        page.root.children.append(Element("text", section.mark, box=[0, 0, 500, 500]))
    return page.root


_RENDERERS: dict[str, Callable[[Iterable[Section], str], Iterator[str]]] = {
    "markdown": _markdown,
    "html": _html,
    "json": _json,
}
