"""Writes a text file beside each image, under the name that training tools look for."""

import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from foveal.cli.batch.inputs import SUFFIXES
from foveal.errors import RequestError


class Sidecars:
    def __init__(self, sources: Collection[str], may_overwrite: bool) -> None:
        self._may_overwrite = may_overwrite
        # Other images in the folder count too, so that a sidecar's name does not depend on the
        # run's arguments.
        paths = {Path(os.path.abspath(source)) for source in sources}
        for folder in {path.parent for path in paths}:
            with suppress(OSError):
                paths |= {path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES}
        self._suffixes: defaultdict[str, list[str]] = defaultdict(list)
        for path in paths:
            self._suffixes[_stem(str(path))].append(path.suffix.lower())

    def is_wanted(self, source: str, page: int | None) -> bool:
        return self._may_overwrite or not os.path.lexists(self._path(source, page))

    def write(self, source: str, page: int | None, text: str) -> None:
        """Writes atomically, because a later run would take half a caption for a whole one."""
        path = self._path(source, page)
        temporary = path.with_name(f".foveal-{os.getpid()}.txt")
        try:
            if self.is_wanted(source, page):
                temporary.write_text(text + "\n", "utf-8")
                temporary.replace(path)
        except OSError as error:
            raise RequestError(f"{path.name} cannot be written ({error.strerror}).") from None

    def _path(self, source: str, page: int | None) -> Path:
        # cat.jpg and cat.png cannot both have cat.txt.
        path = Path(source)
        suffixes = self._suffixes[_stem(source)]
        rivals = [s for s in suffixes if (s in (".pdf", ".tif", ".tiff") if page else s != ".pdf")]
        is_shared = len(rivals) > 1 or path.suffix.lower() == ".txt"
        return path.with_name(f"{path.name if is_shared else path.stem}{_page(page)}.txt")


def _stem(source: str) -> str:
    return os.path.splitext(os.path.abspath(source))[0]


def _page(page: int | None) -> str:
    return f".page-{page}" if page else ""
