"""Reads files that have one JSON value on each line, a line at a time."""

import codecs
import json
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from foveal.errors import ConfigError, brief


@dataclass(frozen=True, slots=True)
class LinePlace:
    """Where a line is, which is all that need be held of it."""

    number: int
    offset: int
    checksum: int


class JsonLines:
    """An open file of JSON lines, in UTF-8, UTF-16 or UTF-32, which may be a pipe.

    Lines are read again by their place, so any but a regular UTF-8 file is copied to the disk.
    """

    def __init__(self, path: Path, flag: str) -> None:
        self._path = path
        self._flag = flag
        with self._reporting(), ExitStack() as stack:
            self._file = _open_as_utf8(path, stack)
            self._check_layout()
            self._stack = stack.pop_all()

    def __iter__(self) -> Iterator[tuple[LinePlace, str]]:
        """Yields each line that is not blank, after its place."""
        with self._reporting():
            self._file.seek(0)
            offset = len(codecs.BOM_UTF8) if self._file.read(3) == codecs.BOM_UTF8 else 0
            self._file.seek(offset)
            for number, data in enumerate(self._file, 1):
                text = _decode(data)
                if text:
                    yield LinePlace(number, offset, zlib.crc32(data.rstrip())), text
                offset += len(data)

    def read(self, place: LinePlace) -> str:
        with self._reporting():
            self._file.seek(place.offset)
            data = self._file.readline()
        if zlib.crc32(data.rstrip()) != place.checksum:
            raise ConfigError(
                f"{self._flag} {self._path} has changed during the run; run the command again."
            )
        return _decode(data)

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


def _open_as_utf8(path: Path, stack: ExitStack) -> IO[bytes]:
    file: IO[bytes] = stack.enter_context(path.open("rb"))
    if not file.seekable():
        pipe = file
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(pipe, file)
        file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    if encoding.startswith("utf-8"):
        return file
    file.seek(0)
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    chunks = iter(lambda: file.read(2**16), b"")
    copy.writelines(text.encode() for text in codecs.iterdecode(chunks, encoding))
    return copy


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape").strip()


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
