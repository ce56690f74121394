"""Finds the files that a command's arguments stand for, and the pages to ask about."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from foveal.cli.batch.skipped import Skipped
from foveal.errors import ConfigError, RequestError
from foveal.mm import formats
from foveal.protocol.chat import is_link

STDIN = "-"
SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp",
    ".tif", ".tiff", ".avif", ".heic", ".heif", ".hif", ".pdf",
    ".jp2", ".j2k", ".jpx", ".jpf", ".jxl",
}  # fmt: skip
_RAW_SUFFIXES = {
    ".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf",
    ".rw2", ".rwl", ".pef", ".srw", ".x3f", ".mrw", ".3fr", ".iiq", ".raw",
}  # fmt: skip
_TYPESCRIPT_SUFFIXES = {".ts", ".mts"}  # which transport streams have too
# The folders of thumbnails, snapshots and deleted files that storage boxes and systems leave.
_LITTER = {
    "@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@transcode", "@tmp",
    "@__thumb", "@sharebin", "$recycle.bin", "recycler", "system volume information",
    "__macosx", "lost+found", "network trash folder", "temporary items", "~snapshot",
}  # fmt: skip


def identity(source: str) -> str:
    """Returns a name that is the same for every path to one file."""
    return source if is_link(source) or source == STDIN else os.path.realpath(source)


def may_have_pages(source: str) -> bool:
    return source.lower().endswith((".pdf", ".tif", ".tiff"))


def is_video_file(path: Path) -> bool:
    """Says whether a file is a video, by its name, or by its start if the name may be code's."""
    suffix = path.suffix.lower()
    if suffix not in _TYPESCRIPT_SUFFIXES:
        return suffix in formats.VIDEO_SUFFIXES
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return formats.is_video(file.read(4096))
    except OSError:
        return False


def find_sources(
    arguments: Iterable[str], skipped: Skipped | None = None, takes_videos: bool = False
) -> list[str]:
    """Lists each source once, in order, and notes in `skipped` what else its folders hold.

    A file named outright is kept, even if it is missing.
    """
    skipped = skipped or Skipped()
    found: dict[str, str] = {}
    for argument in arguments:
        is_path = not is_link(argument) and argument != STDIN
        source = str(Path(os.path.expanduser(argument))) if is_path else argument
        is_folder = is_path and os.path.isdir(source)
        for name in _walk(source, skipped, takes_videos) if is_folder else [source]:
            found.setdefault(identity(name), name)
    return list(found.values())


def _walk(top: str, skipped: Skipped, takes_videos: bool) -> Iterator[str]:
    unreadable: list[OSError] = []
    seen: set[str] = set()  # symbolic links may form a loop
    for folder, subfolders, names in os.walk(top, onerror=unreadable.append, followlinks=True):
        seen.add(identity(folder))
        searched = []
        for name in sorted(subfolders):
            path = os.path.join(folder, name)
            if name.startswith(".") or name.lower() in _LITTER:
                skipped.add(path, "hidden or system folder")
            elif identity(path) not in seen:
                searched.append(name)
        subfolders[:] = searched
        paths = [Path(folder, name) for name in sorted(names)]
        yield from _choose_files(paths, skipped, takes_videos)
    yield from (error.filename for error in unreadable)  # these are reported as bad sources


def _choose_files(paths: list[Path], skipped: Skipped, takes_videos: bool) -> Iterator[str]:
    """Yields the sources among the files of one folder."""
    videos = set(filter(is_video_file, paths))
    media = videos | {path for path in paths if path.suffix.lower() in SUFFIXES}
    sidecar_stems = {path.stem for path in media} | {path.name for path in media}
    for path in paths:
        if path.name.startswith("."):
            # The other hidden files are programs' own, as are macOS's "._" twins.
            if path in media and not path.name.startswith("._"):
                skipped.add(path, "hidden file")
        elif path not in media:
            if not _is_sidecar(path, sidecar_stems):
                skipped.add(path, _kind_of(path))
        elif path in videos and not takes_videos:
            skipped.add(path, "video")
        elif os.path.exists(path) and not os.path.isfile(path):
            skipped.add(path, "special file")  # reading a pipe would never end
        else:
            yield str(path)  # a broken link too, to be reported


def _is_sidecar(path: Path, stems: set[str]) -> bool:
    without_page = re.sub(r"\.page-\d+$", "", path.stem)
    return path.suffix == ".txt" and (path.stem in stems or without_page in stems)


def _kind_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in _RAW_SUFFIXES:
        return "raw file"
    return f"{suffix} file" if suffix else "suffixless file"


@dataclass(frozen=True)
class Pages:
    """The pages that --pages selects."""

    ranges: tuple[tuple[int, float], ...] = ((1, math.inf),)

    @classmethod
    def read(cls, text: str) -> "Pages":
        ranges: list[tuple[int, float]] = []
        for part in text.split(","):
            match = re.fullmatch(r"(\d{1,9})(-(\d{1,9})?)?", part.strip(), re.ASCII)
            first = int(match[1]) if match else 0
            last = float(match[3] or math.inf) if match and match[2] else first
            if not 0 < first <= last:
                raise ConfigError(
                    f"--pages must be a list of pages such as 1-3, 2,5 or 4-, not {text!r}."
                )
            ranges.append((first, last))
        return cls(tuple(ranges))

    def check_any(self, count: int) -> None:
        """Raises unless some of a document's `count` pages are selected."""
        if all(first > count for first, _ in self.ranges):
            noun = "page" if count == 1 else "pages"
            raise RequestError(f"it has {count} {noun}, and --pages selects none.")

    def __contains__(self, page: int) -> bool:
        return any(first <= page <= last for first, last in self.ranges)
