"""Places on a page."""

from typing import NamedTuple


class Box(NamedTuple):
    """A rectangle, in fractions of a page from its top left corner."""

    left: float = 0
    top: float = 0
    right: float = 1
    bottom: float = 1

    @property
    def area(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top)

    def has_centre_of(self, other: "Box") -> bool:
        x = (other.left + other.right) / 2
        y = (other.top + other.bottom) / 2
        return self.left <= x < self.right and self.top <= y < self.bottom

    def is_beside(self, other: "Box") -> bool:
        """Says whether two boxes are in one row: they share some height, and no width."""
        shares_height = self.top < other.bottom and other.top < self.bottom
        return shares_height and not self.shares_column_with(other)

    def shares_column_with(self, other: "Box") -> bool:
        return self.left < other.right and other.left < self.right

    def join(self, other: "Box") -> "Box":
        return Box(
            left=min(self.left, other.left),
            top=min(self.top, other.top),
            right=max(self.right, other.right),
            bottom=max(self.bottom, other.bottom),
        )

    def to_part(self, part: "Box") -> "Box":
        """Returns this box in fractions of a part of its page, and cut to that."""
        width = part.right - part.left
        height = part.bottom - part.top
        return Box(
            left=max(0, (self.left - part.left) / width),
            top=max(0, (self.top - part.top) / height),
            right=min(1, (self.right - part.left) / width),
            bottom=min(1, (self.bottom - part.top) / height),
        )

    def from_part(self, part: "Box") -> "Box":
        """Returns a box that is in fractions of a part in fractions of the whole page."""
        width = part.right - part.left
        height = part.bottom - part.top
        return Box(
            left=part.left + self.left * width,
            top=part.top + self.top * height,
            right=part.left + self.right * width,
            bottom=part.top + self.bottom * height,
        )


class PagePart(NamedTuple):
    """What one of a document's images shows: a page, or a part of a very long one."""

    number: int  # of the page, as a PDF reader counts them
    box: Box = Box()
