"""Checks the installed libraries against pyproject.toml, since the proof may run uninstalled."""

import tomllib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from packaging.requirements import Requirement

# The engine's. The web libraries and those that decode files are not needed.
_NEEDED = ("torch", "torchvision", "triton", "transformers", "huggingface-hub", "tokenizers")
_NEEDED += ("jinja2", "numpy", "pillow", "psutil", "safetensors")


def find_problems() -> str | None:
    """Says which libraries are missing or of another version, and what to install."""
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())
    found = []
    wanted = []
    for requirement in map(Requirement, project["project"]["dependencies"]):
        if requirement.name not in _NEEDED:
            continue
        try:
            installed = version(requirement.name)
        except PackageNotFoundError:
            installed = None
        if installed is None or not requirement.specifier.contains(installed, prereleases=True):
            found.append(f"{requirement.name} is {installed or 'missing'}")
            wanted.append(f"'{requirement.name}{requirement.specifier}'")
    if not found:
        return None
    return f"Here {' and '.join(found)}. Run: pip install {' '.join(wanted)}"
