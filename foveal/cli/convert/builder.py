"""Adds a page's elements to a DoclingDocument."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path

from docling_core.types.doc import (
    BoundingBox,
    CodeLanguageLabel,
    ContentLayer,
    DocItemLabel,
    DoclingDocument,
    FloatingItem,
    GraphCell,
    GraphCellLabel,
    GraphData,
    GraphLink,
    GraphLinkLabel,
    ImageRef,
    NodeItem,
    PictureClassificationMetaField,
    PictureClassificationPrediction,
    PictureMeta,
    ProvenanceItem,
    Size,
    TableData,
    TabularChartMetaField,
    TextItem,
)
from docling_core.types.doc.utils import parse_otsl_table_content

from foveal.cli.convert.doctags import (
    CELLS_WITH_TEXT,
    FIGURES,
    LISTS,
    TABLE_TOKENS,
    Element,
    is_field,
)
from foveal.cli.convert.margins import MARGINS
from foveal.cli.convert.sections import LinkedImage

_PRINTED_NUMBER = re.compile(r"\d+\\?[.)] ")  # which may have been escaped for Markdown
_LANGUAGES = {language.value: language for language in CodeLanguageLabel}
_TEXT_LABELS = MARGINS | {
    "title",
    "caption",
    "footnote",
    "formula",
    "paragraph",
    "reference",
    "checkbox_selected",
    "checkbox_unselected",
}


def build(pages: Mapping[int, Element], name: str) -> DoclingDocument:
    """Returns a document of these pages, which are given by their numbers."""
    document = DoclingDocument(name=name)
    for number, page in pages.items():
        document.add_page(page_no=number, size=Size(width=1, height=1))
        _PageBuilder(document, number).add_all(page.children)
    return document


def build_page(page: Element) -> DoclingDocument:
    return build({1: page}, "page")


class _PageBuilder:
    """Adds each element in its order. One that has no place in its parent follows that parent."""

    def __init__(self, document: DoclingDocument, page_number: int) -> None:
        self._document = document
        self._page_number = page_number

    def add_all(self, elements: Iterable[Element]) -> None:
        for element in elements:
            self._add(element)

    def _add(self, element: Element) -> None:
        if element.name in LISTS:
            self._add_list(element, parent=None)
        elif element.name == "otsl" or element.name in FIGURES:
            self._add_floating(element)
        elif element.name == "key_value_region":
            self._add_key_values(element)
        elif element.name == "inline":
            self._add_inline(element)
        elif element.text:
            self._add_text(element)
        else:
            self.add_all(element.children)

    def _add_text(self, element: Element, parent: NodeItem | None = None) -> TextItem:
        place = self._place(element)
        if element.name.startswith("section_header_level_"):
            level = max(1, int(element.name[-1]))
            return self._document.add_heading(element.text, level=level, prov=place, parent=parent)
        if element.name == "code":
            language = _LANGUAGES.get(element.label or "", CodeLanguageLabel.UNKNOWN)
            return self._document.add_code(element.text, language, prov=place, parent=parent)
        return self._document.add_text(
            label=DocItemLabel(element.name if element.name in _TEXT_LABELS else "text"),
            text=element.text,
            prov=place,
            parent=parent,
            content_layer=ContentLayer.FURNITURE if element.name in MARGINS else ContentLayer.BODY,
        )

    def _add_inline(self, element: Element) -> None:
        """Adds runs of text, code and formulas as one line. DocTags drop the spaces between."""
        group = self._document.add_inline_group()
        for child in element.children:
            if not child.text:
                self._add(child)
                continue
            if group.children:
                self._add_text(Element("text", " "), group)
            self._add_text(child, group)

    def _add_list(self, element: Element, parent: NodeItem | None) -> None:
        # Items that have the page's own numbers get no others.
        has_numbers = any(_PRINTED_NUMBER.match(child.text) for child in element.children)
        is_ordered = element.name == "ordered_list" and not has_numbers
        group = None
        item = None
        count = 0
        for child in element.children:
            if child.name in LISTS:
                self._add_list(child, parent=item or parent)
            elif child.name != "list_item":
                self._add(child)
                group = None  # the list goes on below it
                item = None
            elif child.text:
                count += 1
                group = group or self._document.add_list_group(name="list", parent=parent)
                item = self._document.add_list_item(
                    text=child.text,
                    enumerated=is_ordered,
                    marker=f"{count}." if is_ordered else "",
                    prov=self._place(child),
                    parent=group,
                )

    def _add_floating(self, element: Element) -> None:
        """Adds a table, a picture or a chart, with its caption and footnotes."""
        cells = [child for child in element.children if child.name in TABLE_TOKENS]
        others = [child for child in element.children if child.name not in TABLE_TOKENS]
        caption = None
        if others and others[0].name == "caption" and others[0].text:
            caption = self._add_text(others.pop(0))
        place = self._place(element)
        item: FloatingItem
        if element.name == "otsl":
            item = self._document.add_table(_table_data(cells), caption=caption, prov=place)
        else:
            item = self._document.add_picture(caption=caption, prov=place)
            item.meta = _picture_meta(element.label, cells)
            item.image = _image_ref(element.image) if element.image else None
        while others and others[0].name == "footnote" and others[0].text:
            item.footnotes.append(self._add_text(others.pop(0), item).get_ref())
        self.add_all(others)

    def _add_key_values(self, region: Element) -> None:
        fields = [child for child in region.children if is_field(child.name)]
        cells = []
        links = []
        numbers = {int(child.name.partition("_")[2]) for child in fields}
        for child in fields:
            label, _, number = child.name.partition("_")
            cell = GraphCell(
                label=GraphCellLabel(label),
                cell_id=int(number),
                text=child.text,
                orig=child.text,
            )
            cells.append(cell)
            links += [_link(cell.cell_id, target) for target in child.links if target in numbers]
        self._document.add_key_values(GraphData(cells=cells, links=links), prov=self._place(region))
        self.add_all(child for child in region.children if not is_field(child.name))

    def _place(self, element: Element) -> ProvenanceItem | None:
        box = element.page_box
        if not box:
            return None
        left, top, right, bottom = box
        if left > right or top > bottom:
            return None
        return ProvenanceItem(
            page_no=self._page_number,
            bbox=BoundingBox(l=left, t=top, r=right, b=bottom),
            charspan=(0, len(element.text)),
        )


def _link(source: int, target: int) -> GraphLink:
    return GraphLink(label=GraphLinkLabel.TO_VALUE, source_cell_id=source, target_cell_id=target)


def _image_ref(image: LinkedImage) -> ImageRef:
    width, height = image.size
    size = Size(width=width, height=height)
    return ImageRef(mimetype="image/png", dpi=150, size=size, uri=Path(image.link))


def _picture_meta(label: str | None, cells: list[Element]) -> PictureMeta | None:
    if not (label or cells):
        return None
    meta = PictureMeta()
    if label:
        prediction = PictureClassificationPrediction(class_name=label, confidence=1.0)
        meta.classification = PictureClassificationMetaField(predictions=[prediction])
    if cells:
        meta.tabular_chart = TabularChartMetaField(
            title=label or "other",
            chart_data=_table_data(cells),
        )
    return meta


def _table_data(cells: list[Element]) -> TableData:
    """Has Docling work out the spans, on a rectangle that has numbers in place of the texts."""
    runs = groupby(cells, lambda cell: cell.name == "nl")
    rows = [list(row) for is_break, row in runs if not is_break]
    width = max(map(len, rows), default=0)
    texts: dict[str, str] = {}
    otsl = []
    for row in rows:
        for cell in row:
            if cell.text or cell.name in CELLS_WITH_TEXT:
                number = str(len(texts))
                texts[number] = cell.text
                otsl.append(f"<fcel>{number}")
            else:
                otsl.append(f"<{cell.name}>")
        otsl.append("<ecel>" * (width - len(row)) + "<nl>")
    data = parse_otsl_table_content("".join(otsl))
    for table_cell in data.table_cells:
        table_cell.text = texts.get(table_cell.text, "")
    return data
