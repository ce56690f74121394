"""Tells whether a file still has the content that an answer was about."""

import hashlib
import os
import stat
from dataclasses import dataclass

from foveal.cli.batch.inputs import STDIN
from foveal.protocol.chat import is_link


@dataclass(frozen=True)
class Version:
    """The content of a local file at one time."""

    sha256: str
    stamp: str | None  # while this stays the same, the file need not be read again


def read_version(source: str, stamp: str) -> Version | None:
    """Returns a file's version, or None if it cannot be read."""
    try:
        with open(source, "rb") as file:
            return Version(hashlib.file_digest(file, "sha256").hexdigest(), stamp)
    except OSError:
        return None


def is_stream(source: str) -> bool:
    """Says whether a source is standard input or a pipe, which differs on each run."""
    if source == STDIN:
        return True
    if is_link(source) or not os.path.exists(source):
        return False
    return not (os.path.isfile(source) or os.path.isdir(source))


def read_stamp(source: str) -> str | None:
    """Returns a mark that any write to a regular file changes, or None for other sources.

    It has the time of the last change, which, unlike that of modification, cannot be set back.
    """
    if source == STDIN or is_link(source):
        return None
    try:
        status = os.stat(source)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    facts = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return hashlib.sha256(facts.encode()).hexdigest()[:16]
