"""Reads files that have one JSON value on each line, a line at a time."""

import io
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import IO, Any

from foveal.errors import ConfigError, brief


@dataclass(frozen=True, slots=True)
class LinePlace:
    """Where a line is, which is all that need be held of it."""

    number: int
    position: int
    checksum: int


class JsonLines:
    """An open file of JSON lines, in UTF-8, UTF-16 or UTF-32, which may be a pipe."""

    def __init__(self, path: Path, flag: str) -> None:
        self._path = path
        self._flag = flag
        with self._reporting(), ExitStack() as stack:
            self._file = stack.enter_context(_open_text(path))
            self._check_layout()
            self._stack = stack.pop_all()

    def __iter__(self) -> Iterator[tuple[LinePlace, str]]:
        """Yields each line that is not blank, after its place."""
        with self._reporting():
            self._file.seek(0)
            for number in count(1):
                position = self._file.tell()
                line = self._file.readline()
                if not line:
                    return
                text = line.strip()
                if text:
                    yield LinePlace(number, position, hash(text)), text

    def read(self, place: LinePlace) -> str:
        with self._reporting():
            self._file.seek(place.position)
            text = self._file.readline().strip()
        if hash(text) != place.checksum:
            raise ConfigError(
                f"{self._flag} {self._path} has changed during the run; run the command again."
            )
        return text

    def close(self) -> None:
        self._stack.close()

    def _check_layout(self) -> None:
        """Raises if the file as a whole is something else, where every line would be an error."""
        start = [text for _, text in islice(self, 2)]
        if not start:
            return
        first = start[0]
        if first.startswith("[") and (len(start) == 1 or not _is_json(first)):
            cause = "is a JSON array"
            remedy = ", as `jq -c '.[]'` does"
        elif first == "{" and start[-1].startswith('"'):
            cause = "spreads an object over several lines"
            remedy = ", as `jq -c .` does"
        elif len(start) > 1 and not any(text.startswith("{") for _, text in self):
            cause = "has no JSON object"
            remedy = ""
        else:
            return
        raise ConfigError(f"{self._path} {cause}; put one JSON object on each line{remedy}.")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            cause = brief(error)
            raise ConfigError(f"{self._flag} {self._path} cannot be read ({cause}).") from None


def read_jsonl(path: Path, flag: str) -> Iterator[tuple[int, Any]]:
    """Yields each line's number and value."""
    with closing(JsonLines(path, flag)) as lines:
        for place, text in lines:
            try:
                yield place.number, json.loads(text.encode())
            except (ValueError, RecursionError):
                raise ConfigError(
                    f"Line {place.number} of {path} is not valid JSON; put one JSON object on each "
                    "line."
                ) from None


@contextmanager
def _open_text(path: Path) -> Iterator[IO[str]]:
    """Opens a file in its own encoding. A pipe is copied to the disk, to be read again."""
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if not file.seekable():
            pipe = file
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        encoding = json.detect_encoding(file.read(4))
        # In UTF-8 a wrong byte spoils only its own line. In the others it may shift all the rest.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        with io.TextIOWrapper(file, encoding, errors, newline="\n") as text:
            yield text


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
