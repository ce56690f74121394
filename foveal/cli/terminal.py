"""Keeps printed text from controlling the terminal, and reports a failure to print it."""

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
    if usual := sys.stdout:
        raw = _Stdout(usual.fileno(), "w", closefd=False)
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(raw), usual.encoding, usual.errors, line_buffering=raw.isatty()
        )
