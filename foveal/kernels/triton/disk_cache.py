"""Gives foveal a folder of its own in Triton's cache, which it may empty if that is damaged."""

import os
import shutil
from pathlib import Path


def use_own_folder() -> Path:
    home = Path(os.environ.get("TRITON_HOME", "~"), ".triton", "cache").expanduser()
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or home)
    if folder.name != "foveal-kernels":  # a parent process may have chosen it already
        folder /= "foveal-kernels"
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    return folder


def clear() -> None:
    shutil.rmtree(use_own_folder(), ignore_errors=True)
