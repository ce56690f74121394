"""Finds a checkpoint's files, downloading the small ones before the weights."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal.errors import ConfigError, brief

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHT_FILES = ["model*.safetensors"]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path

    @classmethod
    def find(cls, name: str) -> "Checkpoint":
        """Takes a local folder, or downloads a hub repository's configs, tokenizer and template."""
        folder = Path(name).expanduser()
        if not folder.is_dir():
            if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
                raise ConfigError(f"The model {name} is not a folder; give a folder or a hub name.")
            folder = _download(name, _SMALL_FILES)
        if not (folder / "config.json").is_file():
            raise ConfigError(f"{name} has no config.json; give a transformers checkpoint.")
        return cls(name, folder.absolute())

    def fetch_weights(self) -> None:
        """Downloads any missing weight files. The hub shows its progress bars on a terminal."""
        is_local = Path(self.name).expanduser().is_dir()
        if not (is_local or all(path.is_file() for path in self.weight_files())):
            _download(self.name, _WEIGHT_FILES, self.folder.name, show_bars=sys.stderr.isatty())

    def read_json(self, file: str) -> dict[str, Any]:
        """Returns a config file's contents, or an empty dict if the checkpoint has no such file."""
        try:
            return dict(json.loads((self.folder / file).read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError) as error:
            raise ConfigError(f"{file} of {self.name} is unreadable ({brief(error)}).") from error

    def weight_files(self) -> list[Path]:
        shards = self.read_json("model.safetensors.index.json").get("weight_map", {}).values()
        return [self.folder / file for file in sorted(set(shards) or {"model.safetensors"})]

    def list_weights(self) -> dict[str, tuple[str, list[int]]]:
        """Returns each tensor's safetensors type (BF16, F32...) and shape, from the headers."""
        from safetensors import SafetensorError, safe_open

        weights = {}
        for path in self.weight_files():
            try:
                with safe_open(path, "numpy") as stored:
                    for name in stored.offset_keys():
                        tensor = stored.get_slice(name)
                        weights[name] = tensor.get_dtype(), tensor.get_shape()
            except (OSError, SafetensorError) as error:
                raise ConfigError(
                    f"{path.name} of {self.name} is missing or damaged; download the checkpoint "
                    "again, with its weights in safetensors format."
                ) from error
        return weights


@contextmanager
def _hub_timeout() -> Iterator[None]:
    """Gives the hub's listings its downloads' timeout, or a silent hub would hang the start."""
    from huggingface_hub import constants, get_session

    def add_timeout(request: Any) -> None:
        limits, usual = request.extensions["timeout"], constants.HF_HUB_DOWNLOAD_TIMEOUT
        request.extensions["timeout"] = {stage: limit or usual for stage, limit in limits.items()}

    hooks = get_session().event_hooks["request"]
    hooks.append(add_timeout)
    try:
        yield
    finally:
        hooks.remove(add_timeout)


def _download(
    name: str, patterns: list[str], revision: str | None = None, show_bars: bool = False
) -> Path:
    from huggingface_hub import constants, errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with _hub_timeout(), nullcontext() if show_bars else disable_progress_bars():
            folder = snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
    except errors.GatedRepoError as error:
        raise ConfigError(
            f"The model {name} is gated; accept its terms at https://huggingface.co/{name} and "
            "set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ConfigError(
            f"The model {name} is neither a folder nor on the Hugging Face hub; check the name, "
            "or set HF_TOKEN if it is private."
        ) from error
    except Exception as error:  # the hub's HTTP library and its errors differ between releases
        if constants.HF_HUB_OFFLINE:
            raise ConfigError(
                f"The model {name} is not in the cache; unset HF_HUB_OFFLINE to download it, or "
                "give a local folder."
            ) from error
        raise ConfigError(
            f"The model {name} could not be downloaded ({brief(error)}); check the name, the "
            "network and HF_TOKEN, or give a local folder."
        ) from error
    return Path(folder)
