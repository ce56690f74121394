"""Reads a checkpoint's JSON files and safetensors headers. An error names the file."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from foveal.errors import ConfigError, brief

_LFS_POINTER = b"version https://git-lfs."

Header = dict[str, tuple[str, list[int]]]  # each tensor's safetensors type (BF16, F32...) and shape


def read_json(path: Path, owner: str) -> dict[str, Any]:
    """Returns a config file's contents, or an empty dict if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        refuse_lfs_pointer(path, owner)
        raise ConfigError(f"{path.name} of {owner} is unreadable ({brief(error)}).") from error


def refuse_lfs_pointer(path: Path, owner: str) -> None:
    """Raises if the file is what a clone without Git LFS has in place of a large one."""
    try:
        with path.open("rb") as file:
            is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
    except OSError:
        return
    if is_pointer:
        raise ConfigError(
            f"{path.name} of {owner} is only a Git LFS pointer; run git lfs pull in its folder."
        ) from None


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with `changes` made at any depth."""
    result = dict(base)
    for key, value in changes.items():
        are_objects = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if are_objects else value
    return result


def read_headers(paths: Iterable[Path], owner: str) -> Header:
    from safetensors import SafetensorError, safe_open

    header = {}
    for path in paths:
        try:
            with safe_open(path, "numpy") as stored:
                for name in stored.offset_keys():
                    tensor = stored.get_slice(name)
                    header[name] = tensor.get_dtype(), tensor.get_shape()
        except (OSError, SafetensorError) as error:
            refuse_lfs_pointer(path, owner)
            raise ConfigError(
                f"{path.name} of {owner} is missing or damaged; download the checkpoint again, "
                "with its weights in safetensors format."
            ) from error
    return header
