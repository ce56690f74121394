"""Prints results, notes and the status line, and keeps their text from controlling the terminal."""

import io
import re
import sys
from typing import Any

from foveal.errors import ConfigError

# Control characters, and the overrides of direction that can make one name look like another.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escaped(text: str, keep: str = "") -> str:
    """Returns text for display, with each control character as Python would write it."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in keep else repr(found[0])[1:-1], text)


def for_stdout(text: str) -> str:
    """Escapes a result for a terminal, but for its lines and tabs. A pipe gets it unchanged."""
    return escaped(text, keep="\n\t") if sys.stdout.isatty() else text


def name_of(source: str, page: int | None = None) -> str:
    """Returns a source's name for display. A data URL is cut short."""
    name = source if len(source) <= 300 else source[:60] + "..."
    name = escaped(name.encode(errors="replace").decode())
    return f"{name}, page {page}" if page else name


def show_status(text: str) -> None:
    """Replaces the last line of a terminal. A log gets nothing."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{escaped(text)}", end="", file=sys.stderr, flush=True)


def say(text: str) -> None:
    """Prints a line to standard error, over any status line."""
    show_status("")
    print(escaped(text), file=sys.stderr, flush=True)


class _Stdout(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ConfigError(f"Standard output cannot be written ({error.strerror}).") from None


def guard_stdout() -> None:
    """Makes a failed write to standard output, as to a full disk, raise ConfigError."""
    stdout = sys.stdout
    if stdout:
        raw = _Stdout(stdout.fileno(), "w", closefd=False)
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(raw), stdout.encoding, stdout.errors, line_buffering=raw.isatty()
        )
