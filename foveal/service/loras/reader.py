"""Finds an adapter's files and its base model, and has the two checked against each other."""

import hashlib
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from foveal.config import hub
from foveal.config.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from foveal.config.checkpoint import Checkpoint
from foveal.config.lora_modules import LoraModule
from foveal.config.named_model import NamedModel
from foveal.errors import ConfigError, EngineError, quoted
from foveal.protocol.lora import FileStamp, Lora

if TYPE_CHECKING:
    from foveal.models.lora.checker import LoraChecker

logger = logging.getLogger(__name__)

_FILES_READ = (ADAPTER_WEIGHTS, *hub.SMALL_FILES, "*/config.json", "*/*.jinja")


@dataclass(frozen=True)
class ServedLora:
    """An adapter on offer. A request holds it to its end, even if it is unloaded meanwhile."""

    lora: Lora
    module: LoraModule
    base: str  # the model's served name
    digest: str  # of its weights and their scalings


class LoraReader:
    """Reads adapters for a server's models. Its calls block, and raise ConfigError."""

    def __init__(self, models: Sequence[NamedModel]) -> None:
        self._models = models
        self._checkers: dict[str, LoraChecker] = {}
        self._copies: tempfile.TemporaryDirectory[str] | None = None

    def read_at_start(self, module: LoraModule) -> ServedLora:
        """Reads an adapter that the operator named, from any folder or from the hub."""
        try:
            adapter = _read_config(module.path, hub.find_folder(module.path))
            adapter.fetch_weights()
            return self._check(module, adapter)
        except ConfigError as error:
            raise ConfigError(f"--lora-modules {module.name}={module.path}: {error}") from None

    def read_at_run_time(self, module: LoraModule, allowed_path: str) -> ServedLora:
        """Reads an adapter that a request named, which has to lie under `allowed_path`.

        Its weights are copied, since a trainer will soon overwrite or delete its checkpoint.
        """
        folder = _find_inside(module.path, Path(allowed_path).resolve())
        served = self._check(module, _read_config(str(folder), folder))
        try:
            self._copies = self._copies or tempfile.TemporaryDirectory(prefix="foveal-lora-")
            return _with_own_copy(served, self._copies.name)
        except OSError as error:
            raise EngineError(
                f"The adapter {module.name} could not be copied ({error.strerror}). Make room in "
                "the server's TMPDIR.",
                code="load_failed",
            ) from error

    def close(self) -> None:
        if self._copies:
            self._copies.cleanup()

    def _check(self, module: LoraModule, adapter: Adapter) -> ServedLora:
        trained_on = adapter.options.get("base_model_name_or_path")
        model = self._choose_base(module, trained_on)
        base = model.names[0]
        if not model.settings.enable_lora:
            raise ConfigError(f"{base} takes no adapters; give it enable-lora in --config.")
        if base not in self._checkers:
            self._checkers[base] = _make_checker(model)

        doubt = ""
        if trained_on and not module.base_model_name and not _may_name(trained_on, model):
            doubt = f" Its config says that it was trained on {quoted(trained_on)}, not {base}."
        try:
            lora = self._checkers[base].check(adapter, module.name)
        except ConfigError as error:
            raise ConfigError(f"{error}{doubt}") from None
        if doubt:
            logger.warning("The adapter %r fits, but may be the wrong one.%s", module.name, doubt)
        return ServedLora(lora, module, base, _digest(lora))

    def _choose_base(self, module: LoraModule, trained_on: str | None) -> NamedModel:
        """Returns the model that the operator or the adapter names, or else the only candidate."""
        wanted = module.base_model_name or trained_on
        models = self._models
        matches = [model for model in models if wanted in model.names]
        matches = matches or [model for model in models if wanted == model.settings.model]
        if not matches:
            matches = [model for model in models if model.settings.enable_lora]
            if module.base_model_name:
                matches = [model for model in matches if _may_name(module.base_model_name, model)]
        if len(matches) != 1:
            names = ", ".join(model.names[0] for model in models)
            raise ConfigError(
                f"The adapter {module.name} is for {quoted(str(wanted))}, which does not pick one "
                f"of the models here; give it a base_model_name from {names}."
            )
        return matches[0]


def _may_name(name: str, model: NamedModel) -> bool:
    """Says whether a name may be the model's, or that of a local or quantised copy of it."""
    wanted = PurePath(name).name.lower()
    known = (PurePath(own).name.lower() for own in (*model.names, model.settings.model))
    return any(wanted in own or own in wanted for own in known)


def _digest(lora: Lora) -> str:
    with lora.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(ascii(sorted(lora.pairs.items())).encode())
    return digest.hexdigest()


def _make_checker(model: NamedModel) -> "LoraChecker":
    from foveal.models.lora.checker import LoraChecker
    from foveal.processors.registry import open_family

    checkpoint = Checkpoint.of(model.settings)
    if open_family(checkpoint, model.settings.model_impl).model_impl != "native":
        raise ConfigError(
            f"{model.names[0]} runs on the generic backend, which cannot batch adapters; serve "
            "each adapter as a MODEL of its own."
        )
    return LoraChecker(model.settings, checkpoint)


def _read_config(name: str, folder: Path) -> Adapter:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise ConfigError(f"{name} has no {ADAPTER_CONFIG}; give a folder that PEFT has saved.")
    return Adapter.read(name, folder)


def _find_inside(path: str, root: Path) -> Path:
    """Returns the folder, unless it or a file that will be read leads out of `root`."""
    outside = ConfigError(
        f"{quoted(path)} is not a folder under --allowed-lora-path, or links to files outside it. "
        "A relative path starts at that folder."
    )
    try:
        folder = (root / path).resolve(strict=True)
        if not (folder.is_relative_to(root) and folder.is_dir()):
            raise outside
        listed = (file for pattern in _FILES_READ for file in folder.glob(pattern))
        files = [file.resolve(strict=True) for file in listed]
    except (OSError, ValueError, RuntimeError):  # the last is for a loop of links
        raise outside from None
    if not all(file.is_relative_to(root) and file.is_file() for file in files):
        raise outside
    return folder


def _with_own_copy(served: ServedLora, folder: str) -> ServedLora:
    """Returns the adapter with its weights copied into `folder`. The copy goes when it does."""
    lora = served.lora
    descriptor, name = tempfile.mkstemp(suffix=".safetensors", dir=folder)
    os.close(descriptor)
    path = Path(name)
    try:
        shutil.copyfile(lora.path, path)
        if FileStamp.of(lora.path) != lora.stamp:
            raise ConfigError(f"The adapter {lora.name} is still being written; load it again.")
    except BaseException:
        path.unlink()
        raise
    copy = replace(served, lora=replace(lora, path=path, stamp=FileStamp.of(path)))
    weakref.finalize(copy, path.unlink, missing_ok=True)
    return copy
