"""Writes a text file beside each image, under the name that training tools look for."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from foveal.cli.batch.inputs import SUFFIXES, is_video_file, may_have_pages
from foveal.errors import RequestError
from foveal.mm.formats import VIDEO_SUFFIXES


class Sidecars:
    """Names, reads and writes the text files of a run's sources.

    cat.jpg gets cat.txt, or cat.jpg.txt if another image could want that name. A video gives way:
    beside cat.jpg, as in a phone's live photo, cat.mov gets cat.mov.txt.
    """

    def __init__(self, sources: Collection[str], may_overwrite: bool) -> None:
        self._may_overwrite = may_overwrite
        # Other images in the folder count too, so that a sidecar's name does not depend on the
        # run's arguments.
        self._images = {Path(os.path.abspath(source)) for source in sources}
        # The pages that have a sidecar already, by the path of their document's first page's.
        self._pages: defaultdict[Path, list[int]] = defaultdict(list)
        for folder in {path.parent for path in self._images}:
            with suppress(OSError):
                self._scan(folder)
        self._by_stem: defaultdict[Path, list[Path]] = defaultdict(list)
        for path in self._images:
            self._by_stem[path.parent / path.stem].append(path)
        # By inode, which also finds a clash on a disk that ignores letter case.
        self._written_for: dict[tuple[int, int] | None, str] = {}

    def is_wanted(self, source: str, page: int | None) -> bool:
        """Says whether to call `write`, which reports a name that another image has just taken."""
        inode = _inode(self._path(source, page))
        return self._may_overwrite or inode is None or inode in self._written_for

    def is_older_than_source(self, source: str, page: int | None) -> bool:
        with suppress(OSError):
            return self._path(source, page).stat().st_mtime_ns < os.stat(source).st_mtime_ns
        return False

    def beyond_page(self, source: str, last_page: int) -> list[str]:
        """Returns the names of a document's sidecars for pages that it does not have."""
        if not (last_page or may_have_pages(source)):
            return []
        pages = self._pages.get(self._path(source, 1), [])
        return [self._path(source, page).name for page in sorted(pages) if page > last_page]

    def read(self, source: str, page: int | None) -> str | None:
        with suppress(OSError):
            return self._path(source, page).read_text("utf-8-sig", "replace").strip()
        return None

    def write(
        self, source: str, page: int | None, text: str, in_place_of: str | None = None
    ) -> None:
        """Writes atomically, because a later run would take half a caption for a whole one."""
        path = self._path(source, page)
        temporary = path.with_name(f".foveal-{os.getpid()}.txt")
        inode = _inode(path)
        other = self._written_for.get(inode) if inode else None
        if other:
            raise RequestError(f"{path.name} already holds the answer about {other}. Rename one.")
        is_unedited = in_place_of is not None and self.read(source, page) == in_place_of
        if not (is_unedited or self.is_wanted(source, page)):
            return
        try:
            temporary.write_text(text + "\n", "utf-8")
            temporary.replace(path)
        except OSError as error:
            with suppress(OSError):
                temporary.unlink()
            raise RequestError(f"{path.name} cannot be written ({error.strerror}).") from None
        self._written_for[_inode(path)] = Path(source).name

    def _scan(self, folder: Path) -> None:
        for path in folder.iterdir():
            if _is_media(path):
                self._images.add(path)
            elif match := re.fullmatch(r"(?s)(.+)\.page-([1-9][0-9]*)\.txt", path.name):
                self._pages[path.with_name(f"{match[1]}.page-1.txt")].append(int(match[2]))

    def _path(self, source: str, page: int | None) -> Path:
        path = Path(os.path.abspath(source))
        name = path.name if self._needs_full_name(path, bool(page)) else path.stem
        return path.with_name(f"{name}.page-{page}.txt" if page else f"{name}.txt")

    def _needs_full_name(self, path: Path, is_page: bool) -> bool:
        def competes(other: Path) -> bool:
            return may_have_pages(other.name) if is_page else other.suffix.lower() != ".pdf"

        stem = path.parent / path.stem
        rivals = [other for other in self._by_stem.get(stem, ()) if competes(other)]
        if path.suffix.lower() not in VIDEO_SUFFIXES:
            rivals = [other for other in rivals if other.suffix.lower() not in VIDEO_SUFFIXES]
        if len(rivals) > 1 or path.suffix.lower() == ".txt":
            return True
        # b.gif.bmp would take b.gif.txt from b.gif.
        if stem in self._images and stem != path and competes(stem):
            return self._needs_full_name(stem, is_page)
        # a.page-1.png would take a.page-1.txt from a.pdf.
        if not is_page and (named := re.fullmatch(r"(?s)(.+)\.page-[1-9]\d*", path.stem)):
            document = path.parent / named[1]
            others = set(self._by_stem.get(document, ()))
            if document in self._images:
                others.add(document)
            return any(may_have_pages(other.name) for other in others)
        return False


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or is_video_file(path)


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
