"""What the outputs are written from."""

from typing import NamedTuple

from foveal.mm.boxes import Box
from foveal.mm.pdf_text import TextLine

FAILURE_MARK = "Not converted in full"


class LinkedImage(NamedTuple):
    link: str  # from the output's folder
    size: tuple[int, int]  # width and height, in pixels


class Figure(NamedTuple):
    image: LinkedImage | None = None
    description: str | None = None


class Section(NamedTuple):
    """A page in its place in an output, or a part of a very long page."""

    text: str  # DocTags or Markdown
    mark: str | None = None  # tells the reader what is missing here
    source: str = ""
    page: int | None = None  # within its file. None if that could not be read.
    part: Box = Box()  # of the page
    added: tuple[TextLine, ...] = ()  # from the text layer, as the model left them out
    figures: tuple[Figure, ...] = ()  # none, or one for each that the model placed
    digest: str | None = None  # of the source, as two links may be cited alike

    @property
    def begins_page(self) -> bool:
        return self.part.left == 0 and self.part.top == 0
