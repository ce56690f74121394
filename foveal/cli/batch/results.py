"""Writes the JSONL file of results, and resumes from it. docs/recipes.md defines its format."""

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

from foveal.cli.batch.inputs import identity
from foveal.errors import ConfigError

FORMAT = 1

Row = dict[str, Any]
Key = tuple[str, int | None]  # a source's identity, and a page


def as_line(row: Row, asked: Row) -> bytes:
    text = json.dumps(row | {"asked": asked, "format": FORMAT}, ensure_ascii=False)
    # Some readers would break the line at these, and a terminal would obey the others.
    text = re.sub("[\x7f-\x9f\u2028-\u202e]", lambda found: f"\\u{ord(found[0]):04x}", text)
    # A file name that is not UTF-8 is written as JSON escapes, and reads back unchanged.
    return text.encode(errors="backslashreplace") + b"\n"


class Results:
    """A results file, which stays locked until it is closed. The path - is standard output."""

    def __init__(self, path: str, asked: Row, is_retried: Callable[[Key], bool]) -> None:
        """Opens the file, and removes a torn last line and the errors that will be retried."""
        self.path, self._asked = path, asked
        self.done: dict[Key, int] = {}  # where each answered row begins
        self._file: IO[bytes] = sys.stdout.buffer
        if path != "-":
            with self._reporting():
                self._file = _locked(Path(path))
                if Path(path).is_file():
                    self._resume(is_retried)

    def add(self, row: Row) -> None:
        with self._reporting():
            self._file.write(as_line(row, self._asked))
            self._file.flush()

    def text_of(self, key: Key) -> str:
        with open(self.path, "rb") as file:
            file.seek(self.done[key])
            return str(json.loads(file.readline())["text"])

    def close(self) -> None:
        if self.path != "-":
            with self._reporting():
                self._file.close()

    def _resume(self, is_retried: Callable[[Key], bool]) -> None:
        def kept() -> Iterator[tuple[bytes, Row]]:
            for line, row in self._read():
                if "error" not in row or not is_retried(_key(row)):
                    yield line, row

        size, is_whole = 0, True
        for line, row in kept():
            if "error" not in row:
                self._check(row)
                self.done[_key(row)] = size
            size, is_whole = size + len(line), line.endswith(b"\n")
        if size < os.path.getsize(self.path):
            self._replace(line for line, _ in kept())
        if not is_whole:
            self._file.write(b"\n")

    def _read(self) -> Iterator[tuple[bytes, Row]]:
        with open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                if row := _parse(line):
                    if row["format"] > FORMAT:
                        raise ConfigError(
                            f"--output {self.path} was written by a later foveal; upgrade, or "
                            "give another file."
                        )
                    yield line, row
                elif line.strip() and not _is_torn(line):
                    raise ConfigError(
                        f"Line {number} of --output {self.path} is not a describe-image result; "
                        "give another file, or remove that line."
                    )

    def _check(self, row: Row) -> None:
        for name in {**self._asked, **row["asked"]}:
            then, now = row["asked"].get(name), self._asked.get(name)
            if then != now and not (name == "model" and identity(str(then)) == identity(str(now))):
                raise ConfigError(
                    f"--output {self.path} holds answers made with another {name} ({then!r:.80}, "
                    f"not {now!r:.80}); use that again, or give another file."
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


def _key(row: Row) -> Key:
    return identity(row["source"]), row.get("page")


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    kinds = {"source": str, "asked": dict, "format": int}
    if not isinstance(row, dict) or not all(isinstance(row.get(k), t) for k, t in kinds.items()):
        return None
    is_sound = isinstance(row.get("page"), int | None) and row.keys() & {"text", "error"}
    return row if is_sound or row["format"] > FORMAT else None


def _is_torn(line: bytes) -> bool:
    """Says whether a line is a result cut short, or the zeros that a power cut leaves."""
    if line.endswith(b"\n") or not b'{"'.startswith(line.rstrip(b"\0")[:2]):
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False
