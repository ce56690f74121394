"""Compares the files in the searched folders with what the index knows of them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from foveal.cli.search.index import FileRecord


@dataclass(frozen=True)
class LibraryFile:
    source: str  # as the user's arguments lead to it, for the results
    path: str  # absolute, for the index
    stamp: str | None  # None if it cannot be looked at


@dataclass
class Library:
    """The files to search, by what has to be done about them."""

    sources: dict[bytes, list[str]] = field(default_factory=dict)  # of each indexed content
    stale: list[LibraryFile] = field(default_factory=list)  # new, changed or unfinished
    missing: list[str] = field(default_factory=list)  # paths that only the index still has
    returned: list[str] = field(default_factory=list)  # paths that had been missing

    @classmethod
    def compare(
        cls, sources: Sequence[str], folders: Sequence[str], indexed: Mapping[str, FileRecord]
    ) -> "Library":
        """Sorts the `sources` that were found in `folders`. Other folders are left alone."""
        library = cls()
        unseen = set(indexed)
        for source in sources:
            path = os.path.abspath(source)
            stamp = _read_stamp(path)
            record = indexed.get(path)
            unseen.discard(path)
            if record and stamp and record.stamp == stamp:
                library.add(source, record.digest)
                if record.missing_since:
                    library.returned.append(path)
            else:
                library.stale.append(LibraryFile(source, path, stamp))
        roots = [os.path.abspath(os.path.expanduser(folder)) for folder in folders]
        prefixes = tuple(os.path.join(root, "") for root in roots)
        library.missing = [path for path in unseen if path.startswith(prefixes) and _is_gone(path)]
        return library

    def add(self, source: str, digest: bytes) -> None:
        self.sources.setdefault(digest, []).append(source)


def _read_stamp(path: str) -> str | None:
    """Returns what changes when a file does. A copy can set the time of its data, but not both."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_gone(path: str) -> bool:
    """Says whether a file has been removed. One in a folder that cannot be read may not be."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
