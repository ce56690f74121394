import subprocess
import sys

import pytest

# The standard library is imported first, as it would look for its own Windows modules.
AS_ON_WINDOWS = """
import argparse, importlib.metadata, platform, sys, urllib.request, uuid
sys.platform = "win32"
sys.modules |= dict.fromkeys(["fcntl", "resource"])
"""
LINE = "foveal supports Linux and, untested, macOS; on Windows, run it in WSL 2.\n"


def run_on_windows(code):
    command = [sys.executable, "-c", AS_ON_WINDOWS + code, "serve"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("entry", ["main", "describe_image"])
def test_a_command_on_windows_names_the_supported_systems(entry):
    done = run_on_windows(f"from foveal.cli import {entry}; {entry}()")
    assert (done.returncode, done.stderr) == (1, f"error: {LINE}")


def test_so_does_the_python_api():
    assert run_on_windows("from foveal import Model").stderr.endswith(f"ConfigError: {LINE}")
