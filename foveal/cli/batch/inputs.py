"""Finds the files that a command's arguments stand for, and the pages to ask about."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from foveal.errors import ConfigError
from foveal.protocol.chat import is_link

STDIN = "-"
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".hif", ".pdf"),
    *(".jp2", ".j2k", ".jpx", ".jpf", ".jxl"),
}
# The folders of thumbnails, snapshots and deleted files that storage boxes and systems leave.
_LITTER = {
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@transcode", "@tmp"),
    *("@__thumb", "@sharebin", "$recycle.bin", "recycler", "system volume information"),
    *("__macosx", "lost+found", "network trash folder", "temporary items", "~snapshot"),
}


def identity(source: str) -> str:
    """Returns a name that is the same for every path to one file."""
    return source if is_link(source) or source == STDIN else os.path.realpath(source)


def may_have_pages(source: str) -> bool:
    return source.lower().endswith((".pdf", ".tif", ".tiff"))


def find_sources(arguments: Iterable[str]) -> list[str]:
    """Lists each source once, in order. A file named outright is kept, even if it is missing."""
    found: dict[str, str] = {}
    for argument in arguments:
        is_path = not is_link(argument) and argument != STDIN
        source = str(Path(os.path.expanduser(argument))) if is_path else argument
        for name in _walk(source) if is_path and os.path.isdir(source) else [source]:
            found.setdefault(identity(name), name)
    return list(found.values())


def _walk(top: str) -> Iterator[str]:
    unreadable: list[OSError] = []
    seen: set[str] = set()  # symbolic links may form a loop
    for folder, folders, names in os.walk(top, onerror=unreadable.append, followlinks=True):
        seen.add(identity(folder))
        shown = (n for n in folders if not n.startswith(".") and n.lower() not in _LITTER)
        folders[:] = sorted(n for n in shown if identity(os.path.join(folder, n)) not in seen)
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            # A broken link is kept, to be reported. A pipe is skipped, as reading it would never
            # end.
            if path.suffix.lower() in SUFFIXES and not (path.exists() and not path.is_file()):
                yield str(path)
    yield from (error.filename for error in unreadable)  # these are reported as bad sources


@dataclass(frozen=True)
class Pages:
    ranges: tuple[tuple[int, float], ...] = ((1, math.inf),)

    @classmethod
    def read(cls, text: str) -> "Pages":
        ranges: list[tuple[int, float]] = []
        for part in text.split(","):
            if match := re.fullmatch(r"(\d{1,9})(-(\d{1,9})?)?", part.strip(), re.ASCII):
                first = int(match[1])
                ranges.append((first, float(match[3] or math.inf) if match[2] else first))
            if not match or not 0 < ranges[-1][0] <= ranges[-1][1]:
                raise ConfigError(
                    f"--pages must be a list of pages such as 1-3, 2,5 or 4-, not {text!r}."
                )
        return cls(tuple(ranges))

    def __contains__(self, page: int) -> bool:
        return any(first <= page <= last for first, last in self.ranges)
