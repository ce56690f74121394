"""Keeps finished pages on disk, so that a run resumes and its memory does not grow."""

import hashlib
import threading
from dataclasses import asdict, dataclass
from pathlib import Path

from foveal.cli.batch.journal import Journal, Row, encode_row
from foveal.cli.convert.pages import Page
from foveal.mm.boxes import Box
from foveal.mm.pdf_text import TextLine
from foveal.protocol.chat import MediaFile


@dataclass(frozen=True)
class Record:
    """What was last written to an output, so that a later run can tell if a person changed it."""

    digest: str  # of the output
    inputs: list[str]  # the digest of each
    pages: list[str]  # the keys of those that were converted whole
    figures: str  # a digest of their links and descriptions, if they have any


class PageStore:
    """Holds the pages, and a record of each output that was made from them.

    A page is known by its file's bytes and by how it was asked about, never by a name.
    """

    def __init__(self, path: Path, asked: object) -> None:
        self._path = path
        self._asked = asked
        self._journal = Journal(str(path), "a converted page", _is_row)
        self._lock = threading.Lock()  # outputs are written in threads
        self._page_offsets: dict[str, int] = {}
        self._record_offsets: dict[str, int] = {}
        for offset, row in self._journal.resume(lambda _, row: not row.get("fault")):
            if "output" in row:
                self._record_offsets[row["output"]] = offset
            else:
                self._page_offsets[row["key"]] = offset
        self.is_of_use = bool(self._page_offsets or self._record_offsets)  # to a later run

    def key_of(self, file: MediaFile, page: int | None) -> str:
        facts = (file.digest, page, self._asked)
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def __contains__(self, key: str) -> bool:
        return key in self._page_offsets

    def __getitem__(self, key: str) -> Page:
        row = self._journal.row_at(self._page_offsets[key])
        page = Page(**{name: row[name] for name in Page._fields if name in row})
        return page._replace(added=tuple(TextLine(text, Box(*box)) for text, box in page.added))

    def add(self, key: str, page: Page) -> None:
        self._page_offsets[key] = self._append({"key": key, **page._asdict()})
        if not page.fault:
            self.is_of_use = True

    def record_of(self, output: Path) -> Record | None:
        offset = self._record_offsets.get(self._name_of(output))
        if offset is None:
            return None
        row = self._journal.row_at(offset)
        return Record(row["digest"], row["inputs"], row["pages"], row.get("figures", ""))

    def add_record(self, output: Path, record: Record) -> None:
        if record == self.record_of(output):
            return
        name = self._name_of(output)
        self._record_offsets[name] = self._append({"output": name, **asdict(record)})
        self.is_of_use = True

    def close(self) -> None:
        self._journal.close()

    def _name_of(self, output: Path) -> str:
        """Returns a name that holds when the folder is moved."""
        return str(output.relative_to(self._path.parent))

    def _append(self, row: Row) -> int:
        with self._lock:
            return self._journal.add(encode_row(row))


def _is_row(row: Row) -> bool:
    kinds: dict[str, type] = {"key": str, "text": str}
    if "output" in row:
        kinds = {"output": str, "digest": str, "inputs": list, "pages": list}
    return all(isinstance(row.get(name), kind) for name, kind in kinds.items())
