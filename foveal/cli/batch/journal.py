"""An output file of JSON lines, which a kill at any moment leaves fit to resume from."""

import fcntl
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from foveal.errors import ConfigError

Row = dict[str, Any]


def encode_row(row: Row) -> bytes:
    text = json.dumps(row, ensure_ascii=False)
    # Some readers would break the line at these, and a terminal would obey the others.
    text = re.sub("[\x7f-\x9f\u2028-\u202e]", lambda found: f"\\u{ord(found[0]):04x}", text)
    # A file name that is not UTF-8 is written as JSON escapes, and reads back unchanged.
    return text.encode(errors="backslashreplace") + b"\n"


class Journal:
    """It stays locked until it is closed. The path - is standard output.

    `is_row` knows the command's own rows, and `kind` names one of them in an error.
    """

    def __init__(self, path: str, kind: str, is_row: Callable[[Row], bool]) -> None:
        self.path, self._kind, self._is_row = path, kind, is_row
        self._file: IO[bytes] = sys.stdout.buffer
        if path != "-":
            with self._reporting():
                self._file = _locked(Path(path))

    def rows(self) -> Iterator[Row]:
        if self._has_past():
            with self._reporting():
                yield from (row for _, row in self._read())

    def resume(self, is_kept: Callable[[int, Row], bool]) -> Iterator[tuple[int, Row]]:
        """Yields each kept row with its offset, and then removes the others and a torn line.

        `is_kept` gets a row's index too.
        """

        def kept() -> Iterator[tuple[bytes, Row]]:
            return (pair for index, pair in enumerate(self._read()) if is_kept(index, pair[1]))

        if not self._has_past():
            return
        size, is_whole = 0, True
        with self._reporting():
            for line, row in kept():
                yield size, row
                size, is_whole = size + len(line), line.endswith(b"\n")
            if size < os.path.getsize(self.path):
                self._replace(line for line, _ in kept())
            if not is_whole:
                self.add(b"\n")

    def row_at(self, offset: int) -> Row:
        with self._reporting(), open(self.path, "rb") as file:
            file.seek(offset)
            return dict(json.loads(file.readline()))

    def add(self, line: bytes) -> None:
        with self._reporting():
            self._file.write(line)
            self._file.flush()

    def close(self) -> None:
        if self.path != "-":
            with self._reporting():
                self._file.close()

    def _has_past(self) -> bool:
        return self.path != "-" and Path(self.path).is_file()

    def _read(self) -> Iterator[tuple[bytes, Row]]:
        with open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                if isinstance(row := _parse(line), dict) and self._is_row(row):
                    yield line, row
                elif line.strip() and not _is_torn(line):
                    raise ConfigError(
                        f"Line {number} of --output {self.path} is not {self._kind}; give another "
                        "file, or remove that line."
                    )

    def _replace(self, lines: Iterator[bytes]) -> None:
        """Rewrites the file atomically, so that a kill leaves either the old one or the new."""
        path = Path(self.path).resolve()
        fresh = _locked(temporary := path.with_name(f".{path.name}.new"))
        fresh.truncate(0)
        fresh.writelines(lines)
        fresh.flush()
        os.fsync(fresh.fileno())
        shutil.copymode(path, temporary)
        temporary.replace(path)
        self._file.close()
        self._file = fresh

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            is_busy = isinstance(error, BlockingIOError)
            cause = "another run is writing to it" if is_busy else error.strerror
            raise ConfigError(f"--output {self.path} cannot be written ({cause}).") from None


def _locked(path: Path) -> IO[bytes]:
    file = path.open("ab")
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return file


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_torn(line: bytes) -> bool:
    """Says whether a line is a row cut short, or the zeros that a power cut leaves."""
    may_be_row = b'{"'.startswith(line.rstrip(b"\0")[:2])
    return may_be_row and not line.endswith(b"\n") and _parse(line) is None
