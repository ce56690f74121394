"""Reads a section into the tree of elements from which each form is written."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from foveal.cli.convert import doctags, words
from foveal.cli.convert.coverage import Regions
from foveal.cli.convert.doctags import FIGURES, GRID, Element
from foveal.cli.convert.margins import MARGINS, Margins
from foveal.cli.convert.sections import Figure, Section
from foveal.mm.boxes import Box
from foveal.mm.pdf_text import TextLine

_OPENING_FENCE = re.compile(r"```(?:markdown|md)\n")


@dataclass
class PageTree:
    root: Element
    runs: list[str]  # all the text that the output has to have
    dropped: list[str] = field(default_factory=list)  # headers and footers, left out on purpose

    def find_missing(self, shown: list[str]) -> Element:
        """Returns a page with a paragraph for each text that the output lacks."""
        missing = words.find_missing(self.runs, shown + self.dropped)
        return Element("doctag", children=[Element("text", text) for text in missing if text])


def read(section: Section) -> PageTree:
    """Returns what the model wrote, with its figures and the text layer's missing lines."""
    text = section.text.encode(errors="replace").decode()  # Docling refuses a lone surrogate
    root = doctags.parse(text)
    if section.figures:
        for element, figure in zip(_list_figures(root), section.figures, strict=True):
            _attach(element, figure)
    _insert_lines(root, section.added)
    return PageTree(root, doctags.text_runs(text) + [line.text for line in section.added])


def read_for_display(section: Section, margins: Margins, page_number: int) -> PageTree:
    """Reads a page, and makes text of the elements that Docling's Markdown and HTML would hide."""
    page = read(section)
    margins.begin_page()
    for element in page.root.walk():
        if element.name == "key_value_region":
            element.name = "group"
            element.children = _pair_fields(element.children)
        elif element.name == "picture":
            element.label = None  # Docling would show its class, such as "Other", as text
        elif element.name in MARGINS:
            element.name = "text"
            if not margins.is_new(element.text, page_number):
                page.dropped.append(element.text)
                element.text = ""
    return page


def as_paragraphs(lines: Iterable[TextLine]) -> Element:
    page = Element("doctag")
    for text, box in lines:
        page.children.append(Element("text", text, box=[round(side * GRID) for side in box]))
    return page


def read_written(text: str) -> tuple[str, Regions]:
    """Returns an answer's text without tags, and where it saw figures and formulas."""
    if not doctags.is_doctags(text):
        return words.shown_by_markdown(unfenced(text)), Regions()
    root = doctags.parse(text)
    formulas = [element for element in root.walk() if element.name == "formula"]
    regions = Regions(figures=_boxes_of(_list_figures(root)), formulas=_boxes_of(formulas))
    return " ".join(doctags.text_runs(text)), regions


def unfenced(answer: str) -> str:
    """Returns a model's Markdown without the block of code that some put it in."""
    answer = answer.strip()
    if not _OPENING_FENCE.match(answer):
        return answer
    _, *lines = answer.split("\n")
    bare_fences = []  # that do not end a block which names its language
    is_in_code = False
    for index, line in enumerate(lines):
        if line.rstrip() == "```":
            if not is_in_code:
                bare_fences.append(index)
            is_in_code = False
        elif line.startswith("```"):
            is_in_code = True
    if len(bare_fences) % 2:  # or else the answer was cut before the closing one
        del lines[bare_fences[-1]]
    return "\n".join(lines).rstrip()


def _insert_lines(root: Element, blocks: Sequence[TextLine]) -> None:
    places = [_boxes_of(list(element.walk())) for element in root.children]
    for block, paragraph in zip(blocks, as_paragraphs(blocks).children, strict=True):
        index = _find_index(block, places)
        root.children.insert(index, paragraph)
        places.insert(index, _boxes_of([paragraph]))


def _find_index(block: TextLine, places: list[tuple[Box, ...]]) -> int:
    """Returns where a block goes: after what is above it, and then after what is to its left.

    A paragraph follows the whole column to its left, but a lone line follows only its own row.
    """
    index = _find_index_in_column(block.box, places)
    is_paragraph = "\n" in block.text
    for boxes in places[index:]:
        is_left = all(box.right <= block.box.left for box in boxes)
        is_below = any(box.top >= block.box.bottom for box in boxes)
        if not boxes or not is_left or (is_below and not is_paragraph):
            break
        index += 1
    return index


def _find_index_in_column(box: Box, places: list[tuple[Box, ...]]) -> int:
    """Returns the index after the last element above a box in its column.

    If there is none, it is that of the first element in the column or below the box.
    """
    for index in reversed(range(len(places))):
        in_column = [other for other in places[index] if other.shares_column_with(box)]
        if any(other.top <= box.top + 1 / GRID for other in in_column):
            return index + 1
    for index, boxes in enumerate(places):
        if any(other.shares_column_with(box) or other.top >= box.bottom for other in boxes):
            return index
    return len(places)


def _list_figures(root: Element) -> list[Element]:
    return [element for element in root.walk() if element.name in FIGURES and _box_of(element)]


def _boxes_of(elements: list[Element]) -> tuple[Box, ...]:
    return tuple(filter(None, map(_box_of, elements)))


def _box_of(element: Element) -> Box | None:
    """Returns an element's place, unless the model gave none, or one without an area."""
    box = element.page_box
    if box is None:
        return None
    box = box.to_part(Box())  # which cuts it to the page
    return box if box.left < box.right and box.top < box.bottom else None


def _attach(element: Element, figure: Figure) -> None:
    element.image = figure.image
    if figure.description:
        # As the first footnote, it is under the picture in every form, and in the picture's chunk.
        names = [child.name for child in element.children]
        place = names.index("caption") + 1 if "caption" in names else 0
        note = Element("footnote", f"Description: {figure.description}", box=element.box)
        element.children.insert(place, note)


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
