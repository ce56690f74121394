"""An output file of JSON lines, which a kill at any moment leaves fit to resume from."""

import fcntl
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from foveal.cli.files import remove_temporary, temporary_path
from foveal.errors import ConfigError

Row = dict[str, Any]


def encode_row(row: Row) -> bytes:
    text = json.dumps(row, ensure_ascii=False)
    # Some readers would break the line at these, and a terminal would obey the others.
    text = re.sub("[\x7f-\x9f\u2028-\u202e]", lambda found: f"\\u{ord(found[0]):04x}", text)
    # A file name that is not UTF-8 is written as JSON escapes, and reads back unchanged.
    return text.encode(errors="backslashreplace") + b"\n"


class Journal:
    """A file that rows are added to, locked until it is closed. The path - is standard output.

    `is_row` knows the command's own rows, and `kind` names one of them in an error.
    """

    def __init__(self, path: str, kind: str, is_row: Callable[[Row], bool]) -> None:
        self.path = path
        self._kind = kind
        self._is_row = is_row
        self._file: IO[bytes] = sys.stdout.buffer
        self.is_stored = False  # it is a regular file, so its rows can be read again
        if path == "-":
            return
        with self._reporting():
            self._file = _open_locked(Path(path))
            self.is_stored = Path(path).is_file()
        if self.is_stored:
            remove_temporary(path)  # of a run that was killed while it rewrote the file

    def rows(self) -> Iterator[Row]:
        return (row for _, row in self.entries())

    def entries(self) -> Iterator[tuple[int, Row]]:
        """Yields each row with its offset. A torn last line is left out."""
        if not self.is_stored:
            return
        with self._reporting():
            for number, (offset, line) in enumerate(self._lines(), 1):
                row = _parse(line)
                if isinstance(row, dict) and self._is_row(row):
                    yield offset, row
                elif line.strip() and not _is_torn(line):
                    raise ConfigError(
                        f"Line {number} of --output {self.path} is not {self._kind}; give another "
                        "file, or remove that line."
                    )

    def resume(self, is_kept: Callable[[int, Row], bool]) -> Iterator[tuple[int, Row]]:
        """Removes the rows that are not kept, and returns the others with their offsets.

        `is_kept` gets a row's index too.
        """
        indexed = enumerate(self.entries())
        self.remove({offset for index, (offset, row) in indexed if not is_kept(index, row)})
        return self.entries()

    def remove(self, offsets: Set[int]) -> None:
        """Removes the rows at these offsets and a torn last line. The other rows may move.

        This works on a full disk too.
        """
        if not self.is_stored:
            return
        with self._reporting():
            end = 0
            last_line = b"\n"
            for offset, line in self._lines():
                if offset not in offsets and line.strip() and not _is_torn(line):
                    end = offset + len(line)
                    last_line = line
            if end < os.path.getsize(self.path):
                self._file.truncate(end)
            if not last_line.endswith(b"\n"):
                self.add(b"\n")
            if any(offset < end for offset in offsets):
                try:
                    self._rewrite_without(offsets)
                except OSError:  # no room for a copy, or no right to make one
                    self._blank_out(offsets)

    def row_at(self, offset: int) -> Row:
        with self._reporting(), open(self.path, "rb") as file:
            file.seek(offset)
            return dict(json.loads(file.readline()))

    def add(self, line: bytes) -> int:
        """Appends a line, whole or not at all, and returns its offset in a stored file."""
        with self._reporting():
            if not self.is_stored:
                self._write(line)
                return 0
            offset = self._file.seek(0, os.SEEK_END)
            try:
                self._write(line)
            except OSError:
                self._file.truncate(offset)
                raise
            return offset

    def close(self) -> None:
        if self.path != "-":
            with self._reporting():
                self._file.close()

    def _write(self, data: bytes) -> None:
        while data:  # a disk that is nearly full takes only a part
            data = data[self._file.write(data) :]
        self._file.flush()

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        offset = 0
        with open(self.path, "rb") as file:
            for line in file:
                yield offset, line
                offset += len(line)

    def _rewrite_without(self, offsets: Set[int]) -> None:
        """Replaces the file atomically, so that a kill leaves either the old one or the new."""
        temporary = temporary_path(self.path)
        with ExitStack() as on_failure:
            on_failure.callback(remove_temporary, self.path)
            locked = on_failure.enter_context(_open_locked(temporary))
            with temporary.open("wb") as copy:
                for offset, line in self._lines():
                    if offset not in offsets:
                        copy.write(line.lstrip())
            os.fsync(locked.fileno())
            shutil.copymode(self.path, temporary)
            temporary.replace(Path(self.path).resolve())
            on_failure.pop_all()
        self._file.close()
        self._file = locked

    def _blank_out(self, offsets: Set[int]) -> None:
        """Overwrites rows and their line breaks with spaces, which JSON allows before the next."""
        with open(self.path, "r+b") as file:
            for offset, line in self._lines():
                if offset in offsets:
                    os.pwrite(file.fileno(), b" " * len(line), offset)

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


def _open_locked(path: Path) -> IO[bytes]:
    file = path.open("ab", buffering=0)  # a buffer would write a failed row's rest later
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return file


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_torn(line: bytes) -> bool:
    """Says whether a line is a row cut short, or the zeros that a power cut leaves."""
    may_be_row = b'{"'.startswith(line.lstrip(b" ").rstrip(b"\0")[:2])
    return may_be_row and not line.endswith(b"\n") and _parse(line) is None
