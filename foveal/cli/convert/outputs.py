"""Puts a converted document in its place, without costing a better version or a person's edits."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO

from foveal.cli.convert.pages import FAILURE_MARK
from foveal.cli.convert.store import PageStore, Record
from foveal.cli.files import replacing
from foveal.errors import ConfigError


@dataclass(frozen=True)
class Document:
    pieces: Iterable[str]
    sources: list[str]
    inputs: list[str]  # the digest of each source that could be opened
    pages: list[str]  # the keys of those that were converted whole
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
            record = Record(digest, document.inputs, document.pages)
            return _Output(document, draft, record, target, store).save(is_named)
    except OSError as error:
        raise ConfigError(f"--output {target} cannot be written ({error.strerror}).") from None


@dataclass(frozen=True)
class _Output:
    document: Document
    draft: IO[str]
    record: Record  # of the draft
    target: Path
    store: PageStore

    def save(self, is_named: bool) -> str | None:
        digest = _digest_of(self.target)
        last = self.store.record_of(self.target)
        is_untouched = last is not None and last.digest == digest
        if digest in (None, self.record.digest):
            self._replace()
            return None
        if last and not is_untouched and last.pages == self.record.pages:
            if not self.document.is_whole:
                return "kept as it was edited."
            if not is_named:
                return None  # there is nothing new to set against the edits
        if not self.document.is_whole:
            if last and is_untouched and self.document.has_text and self._loses_nothing(last):
                self._replace()
                return None
            return self._keep_after_failure()
        if is_untouched or (is_named and not last):
            self._replace()
            return None
        if is_named or self._is_outdated(last):
            backup = self._back_up()
            self._replace()
            return f"replaced. What it held, with any edits, is in {backup}."
        beside = self._write_beside()
        self.store.add_record(self.target, self.record)
        return f"kept, as it may have been edited. The new conversion is in {beside}."

    def _loses_nothing(self, last: Record) -> bool:
        """Says whether the last output had no page that this one lacks."""
        return set(last.pages) <= set(self.record.pages)

    def _keep_after_failure(self) -> str:
        if not self.document.has_text:
            return "kept as it was, since nothing was converted."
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
            if self._is_ours(path):
                path.unlink()

    def _write_beside(self) -> Path:
        path = next(
            path for path in self._names_beside("new") if not path.exists() or self._is_ours(path)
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

    def _is_ours(self, path: Path) -> bool:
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
