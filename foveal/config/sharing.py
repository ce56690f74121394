"""What the server and an engine tell each other, so that several models can share a device."""

from collections.abc import Iterable
from dataclasses import dataclass

from foveal.errors import ConfigError


@dataclass(frozen=True)
class Footprint:
    """The memory that a model's plan takes."""

    devices: frozenset[str]  # such as cpu or cuda:0
    num_bytes: int  # on each of them
    least_bytes: int  # that it can do with, if it comes when others have taken the rest
    capacity: int  # what each has for all of the server's models

    def overlaps(self, other: "Footprint") -> bool:
        return not self.devices.isdisjoint(other.devices)

    def fits_beside(self, loaded: Iterable["Footprint"]) -> bool:
        """Says whether there is room. A model that has its devices to itself is always tried."""
        num_taken = sum(other.num_bytes for other in loaded if self.overlaps(other))
        return not num_taken or num_taken + self.least_bytes <= self.capacity


@dataclass(frozen=True)
class Sharing:
    """Tells an engine about the server's other models."""

    weight_bytes: int  # in its own files
    others_weight_bytes: tuple[int, ...]  # of those that may be loaded beside it, largest first
    loaded: tuple[Footprint, ...]
    granted: Footprint | None = None  # at its first start, which a restart keeps


class NoRoomError(ConfigError):
    """The model would fit, if another were unloaded."""

    def __init__(self, footprint: Footprint) -> None:
        super().__init__("There is no room for the model beside those that are loaded.")
        self.footprint = footprint

    def __reduce__(self) -> tuple[type["NoRoomError"], tuple[Footprint]]:
        return NoRoomError, (self.footprint,)
