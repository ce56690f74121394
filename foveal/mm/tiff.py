"""Tells a TIFF's pages from its thumbnails, masks and pyramid levels, by their tags alone."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

from PIL.ExifTags import Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

# The bits of NewSubfileType.
_REDUCED = 0b001
_PAGE = 0b010
_MASK = 0b100
_OLD_REDUCED = 2  # the value of SubfileType, which that replaced
_MAX_LEVEL_SCALE = 0.51  # each level of a pyramid is at least a halving


@dataclass(frozen=True)
class _Frame:
    width: int
    height: int
    is_auxiliary: bool  # it is marked as a mask, or as a smaller copy of another
    is_numbered: bool  # it is marked as a page
    is_tiled: bool


def find_pages(data: bytes) -> list[int]:
    """Returns the indices of the frames that are pages."""
    pages = []
    last_page = None
    for index, frame in enumerate(_read_frames(data)):
        if not frame.is_auxiliary and not (last_page and _is_level_of(frame, last_page)):
            pages.append(index)
            last_page = frame
    return pages or [0]


def _is_level_of(frame: _Frame, page: _Frame) -> bool:
    """Says whether a frame is a smaller copy of a tiled one. Slide scanners do not mark theirs."""
    scale = frame.width / page.width
    if frame.is_numbered or not page.is_tiled or scale > _MAX_LEVEL_SCALE:
        return False
    return abs(frame.height - scale * page.height) <= 1 + page.height / page.width


def _read_frames(data: bytes) -> Iterator[_Frame]:
    """Follows the chain of directories. Pillow's seeking fails at a mask that it cannot draw."""
    is_big = data[2] == 43
    tags = ImageFileDirectory_v2(data[: 16 if is_big else 8])
    file = io.BytesIO(data)
    offsets = set()
    while tags.next and tags.next not in offsets:
        offsets.add(tags.next)
        file.seek(tags.next)
        tags.load(file)
        subfile_type = tags.get(Base.NewSubfileType, 0)
        is_reduced = subfile_type & _REDUCED or tags.get(Base.SubfileType) == _OLD_REDUCED
        yield _Frame(
            width=int(tags[Base.ImageWidth]),
            height=int(tags[Base.ImageLength]),
            is_auxiliary=bool(is_reduced or subfile_type & _MASK),
            is_numbered=bool(subfile_type & _PAGE) or Base.PageNumber in tags,
            is_tiled=Base.TileWidth in tags,
        )
