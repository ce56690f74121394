"""Finds an adapter's files and its base model, and has the two checked against each other."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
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


@dataclass(frozen=True)
class ServedLora:
    """An adapter on offer. A request holds it to its end, even if it is unloaded meanwhile."""

    lora: Lora
    module: LoraModule
    base: str  # the model's served name


class LoraReader:
    """Reads adapters for a server's models. Its calls block, and raise ConfigError."""

    def __init__(self, models: Sequence[NamedModel]) -> None:
        self._models = models
        self._checkers: dict[str, LoraChecker] = {}

    def read_at_start(self, module: LoraModule) -> ServedLora:
        """Reads an adapter that the operator named, from any folder or from the hub."""
        try:
            folder = hub.find_folder(module.path)
            adapter = _read_config(module, folder)
            hub.fetch_files(module.path, folder, [ADAPTER_WEIGHTS])
            return self._check(module, adapter)
        except ConfigError as error:
            raise ConfigError(f"--lora-modules {module.name}={module.path}: {error}") from None

    def read_at_run_time(self, module: LoraModule, allowed_path: str) -> ServedLora:
        """Reads an adapter that a request named, which has to lie under `allowed_path`.

        Its weights are copied, since a trainer will soon overwrite or delete its checkpoint.
        """
        folder = _find_inside(module.path, Path(allowed_path).resolve())
        served = self._check(module, _read_config(module, folder))
        try:
            return _with_own_copy(served)
        except OSError as error:
            raise EngineError(
                f"The adapter {module.name} could not be copied ({error.strerror}). Make room in "
                "the server's TMPDIR.",
                code="load_failed",
            ) from error

    def _check(self, module: LoraModule, adapter: Adapter) -> ServedLora:
        model = self._choose_base(module, adapter)
        base = model.names[0]
        if not model.settings.enable_lora:
            raise ConfigError(f"{base} takes no adapters; give it enable-lora in --config.")
        if base not in self._checkers:
            self._checkers[base] = _make_checker(model)
        return ServedLora(self._checkers[base].check(adapter), module, base)

    def _choose_base(self, module: LoraModule, adapter: Adapter) -> NamedModel:
        """Returns the only model, or else the one that the operator or the adapter names."""
        if len(self._models) == 1:
            return self._models[0]
        wanted = module.base_model_name or adapter.options.get("base_model_name_or_path")
        matches = [model for model in self._models if wanted in model.names]
        matches = matches or [model for model in self._models if wanted == model.settings.model]
        if not (matches or module.base_model_name):
            matches = [model for model in self._models if model.settings.enable_lora]
        if len(matches) != 1:
            names = ", ".join(model.names[0] for model in self._models)
            raise ConfigError(
                f"The adapter {module.name} is for {quoted(str(wanted))}, which does not pick one "
                f"of the models here; give it a base_model_name from {names}."
            )
        return matches[0]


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


def _read_config(module: LoraModule, folder: Path) -> Adapter:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise ConfigError(
            f"{quoted(module.path)} has no {ADAPTER_CONFIG}; give a folder that PEFT has saved."
        )
    return Adapter.read(module.name, folder)


def _find_inside(path: str, root: Path) -> Path:
    """Returns the folder, unless it or a file that will be read leads out of `root`."""
    outside = ConfigError(
        f"{quoted(path)} is not a folder under --allowed-lora-path, or links to files outside it; "
        "copy the adapter there."
    )
    try:
        folder = (root / path).resolve(strict=True)
        if not (folder.is_relative_to(root) and folder.is_dir()):
            raise outside
        patterns = (ADAPTER_WEIGHTS, *hub.SMALL_FILES)
        files = [file.resolve(strict=True) for pattern in patterns for file in folder.glob(pattern)]
    except (OSError, ValueError, RuntimeError):  # the last is for a loop of links
        raise outside from None
    if not all(file.is_relative_to(root) and file.is_file() for file in files):
        raise outside
    return folder


def _with_own_copy(served: ServedLora) -> ServedLora:
    """Returns the adapter with its weights in a temporary file, which lasts as long as it does."""
    lora = served.lora
    descriptor, name = tempfile.mkstemp(prefix="foveal-lora-", suffix=".safetensors")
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
