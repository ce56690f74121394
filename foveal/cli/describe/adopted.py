"""Remembers which content the results without a digest are taken to be about.

A released row is never rewritten, so this is kept in a hidden file beside the results.
"""

import hashlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from foveal.cli.batch.journal import Journal, Row, encode_row
from foveal.cli.describe.versions import Version
from foveal.errors import ConfigError


class AdoptedVersions:
    """The version that each such row's file had when a run first came to it."""

    def __init__(self, results_path: str) -> None:
        results = Path(results_path).resolve()
        self._path = results.with_name(f".{results.name}.versions")
        self._journal: Journal | None = None
        self._versions: dict[str, Version] = {}
        if self._path.exists():
            for _, entry in self._open().resume(lambda *_: True):
                self._versions[entry["row"]] = Version(entry["sha256"], entry["stamp"])

    def find(self, row: Row) -> Version | None:
        return self._versions.get(_key_of(row)) if self._versions else None

    def add(self, row: Row, version: Version) -> None:
        key = _key_of(row)
        self._versions[key] = version
        with suppress(ConfigError):  # a full disk or a read-only folder must not stop a resume
            self._open().add(encode_row({"row": key, **asdict(version)}))

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def _open(self) -> Journal:
        self._journal = self._journal or Journal(str(self._path), "a file's version", _is_entry)
        return self._journal


def _key_of(row: Row) -> str:
    return hashlib.sha256(encode_row(row)).hexdigest()[:32]


def _is_entry(entry: Row) -> bool:
    return all(isinstance(entry.get(name), str) for name in ("row", "sha256", "stamp"))
