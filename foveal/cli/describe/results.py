"""Writes the JSONL file of results, and resumes from it. docs/stored-files.md has its format."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from foveal.cli.batch.inputs import STDIN, Pages, identity
from foveal.cli.batch.journal import Journal, Row, encode_row
from foveal.cli.batch.question import Question
from foveal.cli.client.http import ServedModel
from foveal.cli.describe.adopted import AdoptedVersions
from foveal.cli.describe.versions import Version, is_stream
from foveal.errors import ConfigError
from foveal.protocol.chat import is_link

FORMAT = 1

Key = tuple[str, int | None]  # a source's identity, and a page
Content = tuple[str, int | None]  # a file's digest, and a page


def as_asked(question: Question, model: ServedModel) -> Row:
    """Returns the options that must match for a results file to be resumed.

    `max_tokens` is not among them, because a truncated answer is marked as such.
    """
    asked: Row = {"model": model.name, "prompt": question.prompt, "detail": question.detail}
    if model.digest:
        asked["adapter"] = model.digest
    if question.max_image_tokens:
        asked["max_image_tokens"] = question.max_image_tokens
    if question.schema:
        asked["schema"] = hashlib.sha256(json.dumps(question.schema).encode()).hexdigest()[:16]
    if question.choices:
        asked["choice"] = list(question.choices)
    if question.system:
        asked["system"] = question.system
    return asked | question.sampling


@dataclass(frozen=True, slots=True)
class StoredAnswer:
    """Where an answer's row is, and what it is about."""

    file: str  # the source's identity
    page: int | None
    offset: int
    is_cut: bool
    sha256: str | None  # None for a link, and for a row without one until `adopt`
    stamp: str | None

    def is_about(self, version: Version | None) -> bool:
        return version is None or self.sha256 in (None, version.sha256)


class Results:
    """A results file, which stays locked until it is closed. The path - is standard output.

    An answer is removed only once its successor is in the file, so a kill loses neither.
    """

    def __init__(
        self, path: str, asked: Row, other_prompt: str | None, is_named: Callable[[Key], bool]
    ) -> None:
        """Opens the file, and removes a torn last line and the errors that will be retried.

        If its answers have the `other_prompt`, that takes the place of the one in `asked`.
        """
        self.path = path
        self.asked = asked
        self._journal = Journal(path, "a describe-image result", self._is_result)
        self.is_stored = self._journal.is_stored
        self._folder = os.path.dirname(identity(path)) if self.is_stored else os.getcwd()
        self._answers: defaultdict[str, dict[int | None, StoredAnswer]] = defaultdict(dict)
        self._by_content: dict[Content, StoredAnswer] = {}
        # The offsets of the answers whose file is gone, and may turn up under another path.
        self._orphans: defaultdict[Content, list[int]] = defaultdict(list)
        self._obsolete: set[int] = set()  # the offsets of rows that have a successor
        self._digests: dict[str, str] = {}  # of each file, as it was last seen

        self._check_all(other_prompt)
        self._adopted = AdoptedVersions(path)
        retried = self._load(is_named)
        removed = retried | self._obsolete
        self._journal.remove(removed)
        if removed:
            self._load(is_named)  # the other rows have moved

    def find(self, source: str, page: int | None) -> StoredAnswer | None:
        """Returns the last answer about this path, whose file may have changed since."""
        return self._answers[identity(source)].get(page)

    def find_copy(self, version: Version, page: int | None) -> StoredAnswer | None:
        """Returns an earlier run's answer about the same content, be it under another path."""
        return self._by_content.get((version.sha256, page))

    def row_of(self, answer: StoredAnswer) -> Row:
        return self._journal.row_at(answer.offset)

    def lacks_version(self, source: str) -> bool:
        return any(not answer.sha256 for answer in self._answers[identity(source)].values())

    def adopt(self, source: str, version: Version) -> None:
        """Takes a file's answers that have no digest to be about this version of it."""
        answers = self._answers[identity(source)]
        for page, answer in answers.items():
            if not answer.sha256:
                self._adopted.add(self.row_of(answer), version)
                answers[page] = replace(answer, sha256=version.sha256, stamp=version.stamp)

    def note_version(self, source: str, version: Version) -> None:
        self._digests[identity(source)] = version.sha256

    def add(self, row: Row, version: Version | None) -> None:
        """Writes a row, which replaces any answer about the same page if it is one itself."""
        row = row | {"asked": self.asked, "format": FORMAT}
        source = row["source"]
        if not (is_link(source) or is_stream(source)):
            path = os.path.relpath(identity(source), self._folder)
            if path != source:
                row["path"] = path
        if version:
            row["sha256"] = version.sha256
            row["stamp"] = version.stamp
        self._journal.add(encode_row(row))
        if "error" in row:
            return
        page = row.get("page")
        earlier = self.find(source, page)
        if earlier:
            self._obsolete.add(earlier.offset)
        if version and self._orphans.get((version.sha256, page)):  # the file has moved here
            self._obsolete.add(self._orphans[version.sha256, page].pop())

    def retire_lost_pages(
        self, source: str, pages: Collection[int | None], selected: Pages
    ) -> None:
        """Drops the answers about selected pages that an edited file no longer has."""
        file = identity(source)
        for page, answer in self._answers[file].items():
            is_lost = page not in pages and (page is None or page in selected)
            if is_lost and self._has_changed(file, answer.sha256):
                self._obsolete.add(answer.offset)

    def is_outdated(self, file: str, row: Row) -> bool:
        """Says whether a row's file has been seen with other content since."""
        version = self._version_of(row)
        return self._has_changed(file, version.sha256 if version else None)

    def _has_changed(self, file: str, sha256: str | None) -> bool:
        return sha256 is not None and sha256 != self._digests.get(file, sha256)

    def rows(self) -> Iterator[tuple[str, Row]]:
        """Yields each row that has no successor, after its source's identity."""
        for offset, row in self._journal.entries():
            if offset not in self._obsolete:
                yield self._locate(row), row

    def close(self) -> None:
        try:
            if self._obsolete:
                self._journal.remove(self._obsolete)
        finally:
            self._adopted.close()
            self._journal.close()

    def _load(self, is_named: Callable[[Key], bool]) -> set[int]:
        """Indexes the answers, and returns the offsets of the errors that this run retries."""
        self._answers.clear()
        self._by_content.clear()
        self._orphans.clear()
        self._obsolete.clear()
        retried = set()
        for offset, row in self._journal.entries():
            file = self._locate(row)
            page = row.get("page")
            if "error" in row:
                if is_named((file, page)):
                    retried.add(offset)
            elif not is_stream(row["source"]):
                version = self._version_of(row)
                answer = StoredAnswer(
                    file=file,
                    page=page,
                    offset=offset,
                    is_cut=row.get("finish_reason") == "length",
                    sha256=version.sha256 if version else None,
                    stamp=version.stamp if version else None,
                )
                self._index(answer)
        return retried

    def _version_of(self, row: Row) -> Version | None:
        if "sha256" in row:
            return Version(row["sha256"], row.get("stamp"))
        return self._adopted.find(row)

    def _index(self, answer: StoredAnswer) -> None:
        earlier = self._answers[answer.file].get(answer.page)
        if earlier and (earlier.is_cut or earlier.sha256):
            self._obsolete.add(earlier.offset)
        self._answers[answer.file][answer.page] = answer
        if answer.sha256:
            self._digests[answer.file] = answer.sha256
            self._by_content[answer.sha256, answer.page] = answer
            if not os.path.lexists(answer.file):
                self._orphans[answer.sha256, answer.page].append(answer.offset)

    def _locate(self, row: Row) -> str:
        """Returns the identity of a row's source, whatever the working folder."""
        source: str = row["source"]
        if source == STDIN or is_link(source):
            return source
        from_results = identity(os.path.join(self._folder, row.get("path", source)))
        if "sha256" in row:
            is_found = os.path.lexists(from_results)
            return from_results if is_found or not os.path.isabs(source) else identity(source)
        if "path" in row:
            return from_results if os.path.lexists(from_results) else identity(source)
        # Rows of earlier releases do not say which folder they start at.
        for folder in (".", self._folder, *map(str, Path(self._folder).parents)):
            path = os.path.join(folder, source)
            if os.path.lexists(path):
                return identity(path)
        return identity(source)

    def _is_result(self, row: Row) -> bool:
        kinds = {"source": str, "asked": dict, "format": int}
        if not all(isinstance(row.get(name), kind) for name, kind in kinds.items()):
            return False
        if row["format"] > FORMAT:
            raise ConfigError(
                f"--output {self.path} was written by a later foveal; upgrade, or give another "
                "file."
            )
        if not all(isinstance(row.get(name, ""), str) for name in ("path", "sha256", "stamp")):
            return False
        return isinstance(row.get("page"), int | None) and bool(row.keys() & {"text", "error"})

    def _check_all(self, other_prompt: str | None) -> None:
        answers = (row for row in self._journal.rows() if "error" not in row)
        for index, row in enumerate(answers):
            if index == 0 and other_prompt and row["asked"].get("prompt") == other_prompt:
                self.asked = self.asked | {"prompt": other_prompt}
            self._check(row["asked"])

    def _check(self, asked_before: Row) -> None:
        for name in {**self.asked, **asked_before}:
            then = asked_before.get(name)
            now = self.asked.get(name)
            if then != now and not (name == "model" and self._is_same_folder(str(then), str(now))):
                raise ConfigError(
                    f"--output {self.path} holds answers made with another {name} ({then!r:.80}, "
                    f"not {now!r:.80}); use that again, or give another file."
                )

    def _is_same_folder(self, then: str, now: str) -> bool:
        return identity(now) in (identity(then), identity(os.path.join(self._folder, then)))
