"""Turns what a model wrote about each page into Markdown, HTML, Docling's JSON or chunks.

Each page's output is read back, and any of the model's words that it lacks are appended to it.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator

from docling_core.types.doc import ImageRefMode

from foveal.cli.convert import doctags, tree, words
from foveal.cli.convert.builder import build, build_page
from foveal.cli.convert.citations import as_comment
from foveal.cli.convert.doctags import GRID, Element
from foveal.cli.convert.margins import Margins
from foveal.cli.convert.markdown import escape_line, escape_page
from foveal.cli.convert.sections import Section
from foveal.cli.convert.tree import PageTree

_LATEX_COMMENT = re.compile(r"(?<!\\)%")
_CHECKBOXES = {
    "checkbox_selected": "\N{BALLOT BOX WITH CHECK}",
    "checkbox_unselected": "\N{BALLOT BOX}",
}


def render(sections: Iterable[Section], form: str, name: str) -> Iterator[str]:
    """Yields the document in pieces. Only JSON needs all of its pages at once."""
    return _RENDERERS[form](sections, name)


def _mark_page(section: Section) -> str:
    """Returns the comment that names a source and a page, if the section begins one."""
    if section.source and section.begins_page:
        return as_comment(section.source, section.page)
    return ""


def _markdown(sections: Iterable[Section], name: str) -> Iterator[str]:
    margins = Margins()
    gap = ""
    for position, section in enumerate(sections, 1):
        blocks = [_mark_page(section)]
        if doctags.is_doctags(section.text):
            page = tree.read_for_display(section, margins, section.page or position)
            blocks += _markdown_blocks(page)
        else:
            blocks.append(words.close_fence(tree.unfenced(section.text)))
            blocks.append(_export_markdown(tree.as_paragraphs(section.added), escapes_numbers=True))
        if section.mark:
            blocks.append(f"> **{escape_line(section.mark)}**")
        for block in filter(None, blocks):
            yield f"{gap}{block}\n"
            gap = "\n"


def _markdown_blocks(page: PageTree) -> list[str]:
    # A renderer counts on from a list's first number, so "5. " and then "9. " need escapes.
    for escapes_numbers in (False, True):
        body = _export_markdown(page.root, escapes_numbers)
        missing = page.find_missing([words.shown_by_markdown(body)])
        if not missing.children:
            return [body]
    return [body, _export_markdown(missing, escapes_numbers=True)]


def _export_markdown(root: Element, escapes_numbers: bool) -> str:
    document = build_page(escape_page(root, escapes_numbers))
    markdown: str = document.export_to_markdown(
        escape_html=False, escape_underscores=False, image_mode=ImageRefMode.REFERENCED
    )
    return markdown


def _html(sections: Iterable[Section], name: str) -> Iterator[str]:
    yield build({}, name).export_to_html().rpartition("<body>")[0] + "<body>"
    margins = Margins()
    for position, section in enumerate(sections, 1):
        yield _mark_page(section)
        page = tree.read_for_display(section, margins, section.page or position)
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
    whole: str = build_page(root).export_to_html(image_mode=ImageRefMode.REFERENCED)
    return whole.partition("<body>")[2].rpartition("</body>")[0]


def _json(sections: Iterable[Section], name: str) -> Iterator[str]:
    pages: dict[int, Element] = {}
    number = 0
    for section in sections:
        root = _completed_for_json(section)
        if section.begins_page:
            # A document has each number once, so a later file's pages follow the last one's.
            number = max(number + 1, section.page or 1)
            pages[number] = root
        else:
            pages[number].children += root.children
    document = build(pages, name)
    yield json.dumps(document.export_to_dict(), ensure_ascii=False) + "\n"


def _completed_for_json(section: Section) -> Element:
    page = tree.read(section)
    exported = build_page(page.root).export_to_dict()
    page.root.children += page.find_missing(words.texts_in_json(exported)).children
    if section.mark:
        page.root.children.append(Element("text", section.mark, box=[0, 0, GRID, GRID]))
    for element in page.root.walk():
        box = element.page_box
        if box:
            element.box = [side * GRID for side in box.from_part(section.part)]
    return page.root


def _chunks(sections: Iterable[Section], name: str) -> Iterator[str]:
    from foveal.cli.convert.chunks import write_chunks  # the other forms need no chunker

    return write_chunks(sections)


_RENDERERS: dict[str, Callable[[Iterable[Section], str], Iterator[str]]] = {
    "markdown": _markdown,
    "html": _html,
    "json": _json,
    "chunks": _chunks,
}
