"""Keeps finished pages on disk, so that a run resumes and its memory does not grow."""

import hashlib
import os
from pathlib import Path

from foveal.cli.batch.asker import Picture
from foveal.cli.batch.journal import Journal, Row, encode_row
from foveal.cli.convert.pages import Page


class PageStore:
    """A page is known by its file's bytes and by how it was asked about, never by a name."""

    def __init__(self, path: Path, asked: object) -> None:
        self._path, self._asked = path, asked
        self._journal = Journal(str(path), "a converted page", _is_row)
        whole = self._journal.resume(lambda _, row: not row.get("fault"))
        self._offsets = {row["key"]: offset for offset, row in whole}

    def key_of(self, picture: Picture) -> str:
        facts = picture.file.digest, picture.page, self._asked
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def __contains__(self, key: str) -> bool:
        return key in self._offsets

    def __getitem__(self, key: str) -> Page:
        row = self._journal.row_at(self._offsets[key])
        return Page(row["text"], row.get("fault"))

    def add(self, key: str, page: Page) -> None:
        self._offsets[key] = os.path.getsize(self._path)
        self._journal.add(encode_row({"key": key, **page._asdict()}))

    def close(self) -> None:
        self._journal.close()


def _is_row(row: Row) -> bool:
    return isinstance(row.get("key"), str) and isinstance(row.get("text"), str)
