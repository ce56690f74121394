"""Writes a document as JSON lines for retrieval, with docling-core's own chunker.

Pages are chunked one by one, so a chunk has one page to cite, and memory does not grow.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import groupby
from typing import Any

from docling_core.transforms.chunker.hierarchical_chunker import (
    ChunkingDocSerializer,
    ChunkingSerializerProvider,
    HierarchicalChunker,
)
from docling_core.transforms.serializer.markdown import MarkdownTableSerializer
from docling_core.types.doc import DoclingDocument, ImageRefMode

from foveal.cli.convert import tree, words
from foveal.cli.convert.builder import build_page
from foveal.cli.convert.citations import as_json_line
from foveal.cli.convert.doctags import Element
from foveal.cli.convert.margins import Margins
from foveal.cli.convert.sections import Section
from foveal.mm.boxes import Box


class _Serializers(ChunkingSerializerProvider):  # type: ignore[misc]
    def get_serializer(self, doc: DoclingDocument) -> ChunkingDocSerializer:
        """Writes a table in Markdown. The default's sentences repeat some cells and drop others."""
        serializer = ChunkingDocSerializer(doc=doc, table_serializer=MarkdownTableSerializer())
        changes = {"image_mode": ImageRefMode.REFERENCED, "compact_tables": True}
        serializer.params = serializer.params.model_copy(update=changes)
        return serializer


def write_chunks(sections: Iterable[Section]) -> Iterator[str]:
    for _, of_one_source in groupby(sections, lambda section: (section.source, section.digest)):
        chunker = _SourceChunker()
        for section in of_one_source:
            for chunk in chunker.chunk(section):
                yield as_json_line(chunk)


class _SourceChunker:
    """Chunks one source's pages, and carries its headings from each to the next."""

    def __init__(self) -> None:
        self._chunker = HierarchicalChunker(
            serializer_provider=_Serializers(), always_emit_headings=True
        )
        self._margins = Margins()
        self._headings: list[Element] = []

    def chunk(self, section: Section) -> Iterator[dict[str, Any]]:
        page = tree.read_for_display(section, self._margins, section.page or 1)
        carried = self._headings
        self._headings = _find_open_headings([*carried, *page.root.walk()])
        shown = []
        shown_headings = set()
        for text, headings, box in self._chunk_tree(carried, page.root):
            shown.append(text)
            shown_headings.update(headings)
            if not text:  # a heading with nothing under it, which no other chunk may have
                text = headings.pop()
            yield _as_row(section, text, headings, box)

        for element in page.root.walk():
            if _find_level(element) is not None and element.text in shown_headings:
                shown.append(element.text)
        last_headings = [heading.text for heading in self._headings]
        for missing in words.find_missing(page.runs, shown + page.dropped):
            yield _as_row(section, missing, last_headings, None)

    def _chunk_tree(
        self, carried: list[Element], root: Element
    ) -> Iterator[tuple[str, list[str], Box | None]]:
        document = build_page(Element("doctag", children=carried + root.children))
        carried_items = {item.self_ref for item in document.texts[: len(carried)]}
        chunk: Any
        for chunk in self._chunker.chunk(document):
            items = chunk.meta.doc_items if chunk.text else chunk.meta.doc_items[-1:]
            if items[-1].self_ref in carried_items:
                continue
            boxes = [Box(*place.bbox.as_tuple()) for item in items for place in item.prov]
            box = reduce(Box.join, boxes) if boxes else None
            yield chunk.text, chunk.meta.headings or [], box


def _find_level(element: Element) -> int | None:
    """Returns a heading's level, which is 0 for a title, or None for any other element."""
    if element.text and element.name.startswith("section_header_level_"):
        return max(1, int(element.name[-1]))
    return 0 if element.text and element.name == "title" else None


def _find_open_headings(elements: list[Element]) -> list[Element]:
    """Returns the headings that the text after these elements is under."""
    by_level: dict[int, Element] = {}
    for element in elements:
        level = _find_level(element)
        if level is not None:
            by_level = {outer: by_level[outer] for outer in by_level if outer < level}
            by_level[level] = element
    return list(by_level.values())


def _as_row(section: Section, text: str, headings: list[str], box: Box | None) -> dict[str, Any]:
    return {
        "source": section.source,
        "page": section.page,
        "text": text,
        "headings": headings,
        "from_text_layer": any(text.split() == block.text.split() for block in section.added),
        "error": section.mark,
        "box": [round(side, 5) for side in box.from_part(section.part)] if box else None,
    }
