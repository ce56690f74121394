"""Writes a text file beside each image, under the name that training tools look for."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from foveal.cli.batch.inputs import SUFFIXES, may_have_pages
from foveal.errors import RequestError


class Sidecars:
    """cat.jpg gets cat.txt, or cat.jpg.txt if another image could want that name."""

    def __init__(self, sources: Collection[str], may_overwrite: bool) -> None:
        self._may_overwrite = may_overwrite
        # Other images in the folder count too, so that a sidecar's name does not depend on the
        # run's arguments.
        self._images = {Path(os.path.abspath(source)) for source in sources}
        for folder in {path.parent for path in self._images}:
            with suppress(OSError):
                self._images |= {p for p in folder.iterdir() if p.suffix.lower() in SUFFIXES}
        self._by_stem: defaultdict[Path, list[Path]] = defaultdict(list)
        for path in self._images:
            self._by_stem[path.parent / path.stem].append(path)
        # By inode, which also finds a clash on a disk that ignores letter case.
        self._written_for: dict[tuple[int, int] | None, str] = {}

    def is_wanted(self, source: str, page: int | None) -> bool:
        """Says whether to call `write`, which reports a name that another image has just taken."""
        inode = _inode(self._path(source, page))
        return self._may_overwrite or inode is None or inode in self._written_for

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
        if (inode := _inode(path)) and (other := self._written_for.get(inode)):
            raise RequestError(f"{path.name} already holds the answer about {other}. Rename one.")
        try:
            if self.is_wanted(source, page) or (
                in_place_of and self.read(source, page) == in_place_of
            ):
                temporary.write_text(text + "\n", "utf-8")
                temporary.replace(path)
                self._written_for[_inode(path)] = Path(source).name
        except OSError as error:
            raise RequestError(f"{path.name} cannot be written ({error.strerror}).") from None

    def _path(self, source: str, page: int | None) -> Path:
        path = Path(os.path.abspath(source))
        name = path.name if self._needs_full_name(path, bool(page)) else path.stem
        return path.with_name(f"{name}.page-{page}.txt" if page else f"{name}.txt")

    def _needs_full_name(self, path: Path, is_page: bool) -> bool:
        def competes(other: Path) -> bool:
            return may_have_pages(other.name) if is_page else other.suffix.lower() != ".pdf"

        stem = path.parent / path.stem
        if sum(map(competes, self._by_stem.get(stem, ()))) > 1 or path.suffix.lower() == ".txt":
            return True
        # b.gif.bmp would take b.gif.txt from b.gif.
        if stem in self._images and stem != path and competes(stem):
            return self._needs_full_name(stem, is_page)
        # a.page-1.png would take a.page-1.txt from a.pdf.
        if not is_page and (named := re.fullmatch(r"(?s)(.+)\.page-[1-9]\d*", path.stem)):
            document = path.parent / named[1]
            others = {*self._by_stem.get(document, ())} | ({document} & self._images)
            return any(may_have_pages(other.name) for other in others)
        return False


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
