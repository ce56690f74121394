"""Refuses an operating system that foveal cannot run on."""

import sys

from foveal.errors import ConfigError


def check_supported() -> None:
    """Raises ConfigError on Windows. Call it before the imports that need POSIX, such as fcntl."""
    if sys.platform == "win32":
        raise ConfigError(
            "foveal supports Linux and, untested, macOS; on Windows, run it in WSL 2."
        )
