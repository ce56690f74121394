"""Reads files that have one JSON value on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foveal.errors import ConfigError, brief


def read_lines(path: Path, flag: str) -> Iterator[tuple[int, str]]:
    """Yields each non-blank line and its number. The file may be UTF-8, UTF-16 or UTF-32."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{flag} {path} cannot be read ({brief(error)}).") from None
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield number, line.strip()


def read_jsonl(path: Path, flag: str) -> Iterator[tuple[int, Any]]:
    for number, line in read_lines(path, flag):
        try:
            yield number, json.loads(line.encode())
        except (ValueError, RecursionError):
            raise ConfigError(
                f"Line {number} of {path} is not valid JSON; put one JSON object on each line."
            ) from None
