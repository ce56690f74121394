"""A search's matches, and how they are printed."""

import json
from dataclasses import dataclass

from foveal.cli.search.index import Place
from foveal.cli.terminal import name_of


@dataclass(frozen=True)
class Match:
    source: str
    place: Place
    score: float  # the cosine of its vector and the query's

    @property
    def name(self) -> str:
        return name_of_place(self.source, self.place)

    def as_line(self) -> str:
        return f"{self.score:.3f}  {self.name}"

    def as_json(self) -> str:
        place = {name: value for name, value in self.place._asdict().items() if value is not None}
        return json.dumps({"source": self.source, **place, "score": round(self.score, 6)})


def name_of_place(source: str, place: Place) -> str:
    """Returns a name such as "talk.mp4, at 12:05" or "report.pdf, page 3"."""
    if place.time is None:
        return name_of(source, place.page)
    minutes, seconds = divmod(round(place.time), 60)
    hours, minutes = divmod(minutes, 60)
    clock = f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
    return f"{name_of(source)}, at {clock}"
