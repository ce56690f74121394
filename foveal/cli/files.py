"""Writes a command's output files whole or not at all."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from foveal.errors import ConfigError

# What a spreadsheet would run.
FORMULA = r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]"


def check_writable(path: str | Path, flag: str) -> None:
    """Finds a wrong path before the work that would be written there."""
    target = Path(path).resolve()
    if target.is_dir():
        cause = "it is a folder"
    elif not target.parent.is_dir():
        cause = "its folder does not exist"
    elif not os.access(target.parent, os.W_OK):
        cause = "its folder is read-only"
    elif target.exists() and not target.is_file():
        cause = "it is not a regular file"
    else:
        return
    raise ConfigError(f"{flag} {path} cannot be written ({cause}).")


def temporary_path(path: str | Path) -> Path:
    """Returns where a file's next version is written. The name is fixed, so none pile up."""
    target = Path(path).resolve()
    return target.with_name(f".{target.name}.new")


def remove_temporary(path: str | Path) -> None:
    with suppress(OSError):
        temporary_path(path).unlink()


@contextmanager
def replacing(path: str | Path, flag: str, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Yields a file that takes the place of `path` once all of it is on the disk."""
    target = Path(path).resolve()
    temporary = temporary_path(target)
    try:
        with temporary.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise ConfigError(f"{flag} {path} cannot be written ({error.strerror}).") from None
    finally:
        remove_temporary(target)


def as_cell(value: object) -> str:
    """Returns a CSV cell's text. An apostrophe keeps a spreadsheet from running it as a formula."""
    if isinstance(value, str):
        return f"'{value}" if re.match(FORMULA, value) else value
    return "" if value is None else json.dumps(value, ensure_ascii=False)
