"""Puts a converted document in its place, without costing a better version or a person's edits."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from pathlib import Path
from typing import IO

from foveal.cli.convert.sections import FAILURE_MARK
from foveal.cli.convert.store import PageStore, Record
from foveal.cli.files import replacing
from foveal.errors import ConfigError


@dataclass(frozen=True)
class Document:
    pieces: Iterable[str]
    sources: list[str]
    inputs: list[str]  # the digest of each source that could be opened
    pages: list[str]  # the keys of those that were converted whole
    figures: str  # a digest of their links and descriptions, if they have any
    is_whole: bool
    has_text: bool
    has_stored_pages: bool  # some were converted by an earlier run


def save(document: Document, target: Path, store: PageStore, is_named: bool) -> str | None:
    """Writes a document, and returns a sentence if the user has to know where things are.

    `is_named` says that the user named this very file, and not just its folder.
    """
    try:
        with tempfile.TemporaryFile(
            "w+",
            encoding="utf-8",
            errors="backslashreplace",
            newline="",
            dir=target.parent,
        ) as draft:
            draft.writelines(document.pieces)
            draft.seek(0)
            digest = hashlib.file_digest(draft.buffer, "sha256").hexdigest()  # type: ignore[call-overload]
            record = Record(digest, document.inputs, document.pages, document.figures)
            return _Output(document, draft, record, target, store).save(is_named)
    except OSError as error:
        raise ConfigError(f"--output {target} cannot be written ({error.strerror}).") from None


class _State(Enum):
    """What is known of the file that is in an output's place."""

    UNTOUCHED = auto()  # it holds what a run wrote
    CORRECTED = auto()  # a person has changed a conversion of the same pages
    EDITED = auto()  # a person has changed a conversion of other pages, or by another model
    UNKNOWN = auto()  # no run has a record of it


@dataclass(frozen=True)
class _Output:
    """A document's draft, on its way to the target."""

    document: Document
    draft: IO[str]
    record: Record  # of the draft
    target: Path
    store: PageStore

    def save(self, is_named: bool) -> str | None:
        digest = _digest_of(self.target)
        if digest in (None, self.record.digest):
            self._replace()
            return None
        last = self.store.record_of(self.target)
        if last is None:
            state = _State.UNKNOWN
        elif last.digest == digest:
            state = _State.UNTOUCHED
        elif (last.pages, last.figures) == (self.record.pages, self.record.figures):
            state = _State.CORRECTED
        else:
            state = _State.EDITED
        if self.document.is_whole:
            return self._save_whole(state, last, is_named)
        return self._save_with_failures(state, last)

    def _save_whole(self, state: _State, last: Record | None, is_named: bool) -> str | None:
        """Saves a document that has all of its pages.

        | The target | If named         | In a folder                                  |
        | ---------- | ---------------- | -------------------------------------------- |
        | UNTOUCHED  | Replace          | Replace                                      |
        | CORRECTED  | Back up, replace | Keep                                         |
        | EDITED     | Back up, replace | The same if outdated. Otherwise write beside |
        | UNKNOWN    | Replace          | As for EDITED                                |
        """
        if state is _State.UNTOUCHED or (state is _State.UNKNOWN and is_named):
            self._replace()
            return None
        if state is _State.CORRECTED and not is_named:
            return None
        if is_named or self._is_outdated(last):
            backup = self._back_up()
            self._replace()
            return f"replaced. What it held, with any edits, is in {backup}."
        beside = self._write_beside()
        self.store.add_record(self.target, self.record)
        return f"kept, as it may have been edited. The new conversion is in {beside}."

    def _save_with_failures(self, state: _State, last: Record | None) -> str | None:
        """Saves a document that lacks pages. It replaces only a run's own, with no more pages."""
        if state is _State.CORRECTED:
            return "kept as it was edited."
        if not self.document.has_text:
            return "kept as it was, since nothing was converted."
        if last and state is _State.UNTOUCHED and set(last.pages) <= set(self.record.pages):
            self._replace()
            return None
        return (
            f"kept as it was, since pages failed. What was converted is in {self._write_beside()}, "
            "and the same command tries the rest again."
        )

    def _is_outdated(self, last: Record | None) -> bool:
        """Says whether the target was made from other input, or has marks that a run has mended."""
        if last:
            return last.inputs != self.record.inputs
        if FAILURE_MARK.encode() in self.target.read_bytes():
            return True
        if self.document.has_stored_pages:
            return False
        written = self.target.stat().st_mtime_ns
        files = filter(os.path.isfile, self.document.sources)
        return any(os.stat(file).st_mtime_ns > written for file in files)

    def _replace(self) -> None:
        self._write(self.target)
        for path in self._names_beside("new"):
            if not path.exists():
                return
            if self._is_untouched(path):
                path.unlink()

    def _write_beside(self) -> Path:
        path = next(
            path
            for path in self._names_beside("new")
            if not path.exists() or self._is_untouched(path)
        )
        self._write(path)
        return path

    def _back_up(self) -> Path:
        path = next(path for path in self._names_beside("old") if not os.path.lexists(path))
        shutil.copy2(self.target, path)
        return path

    def _write(self, path: Path) -> None:
        if _digest_of(path) != self.record.digest:
            self.draft.seek(0)
            with replacing(path, "--output") as file:
                shutil.copyfileobj(self.draft, file)
        self.store.add_record(path, self.record)

    def _is_untouched(self, path: Path) -> bool:
        """Says whether a file holds just what a run wrote there."""
        last = self.store.record_of(path)
        return _digest_of(path) == (last or self.record).digest

    def _names_beside(self, suffix: str) -> Iterator[Path]:
        """Yields a.md.new, a.md.new2 and so on, which no input's output can be called."""
        yield Path(f"{self.target}.{suffix}")
        for number in count(2):
            yield Path(f"{self.target}.{suffix}{number}")


def _digest_of(path: Path) -> str | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
