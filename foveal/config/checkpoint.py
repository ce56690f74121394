"""Finds a checkpoint's files, downloading the small ones before the weights."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

from foveal.config import hub
from foveal.config.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from foveal.config.files import read_headers, read_json
from foveal.config.overlay import overlay
from foveal.config.pooling import PoolingConfig
from foveal.config.processor_kwargs import read_processor_kwargs
from foveal.config.runner import choose_pooling
from foveal.config.sentence_transformers import MODULES, SentenceTransformersFiles
from foveal.config.settings import Settings
from foveal.errors import ConfigError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
DOWNLOAD_INSTEAD = "download the original checkpoint, or its FP8, AWQ, GPTQ or NVFP4 one"


@dataclass(frozen=True)
class Checkpoint:
    """A model's files. With a PEFT adapter, `name` and `folder` are those of its base model."""

    name: str
    folder: Path
    adapter: Adapter | None = None
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)  # of its config
    image_limits: Mapping[str, int] = field(default_factory=dict)  # for its image processor
    pooling: PoolingConfig | None = None  # None if it is to generate
    assistant: "Checkpoint | None" = None  # that drafts for it

    @classmethod
    def of(cls, settings: Settings) -> "Checkpoint":
        found = cls.find(settings.model, settings.revision)
        if found.is_assistant:
            raise ConfigError(
                f"{found.name} is an assistant, which only drafts for a Gemma 4 model; serve that "
                f"""model, with --speculative-config '{{"model": "{found.name}"}}'."""
            )
        kwargs = read_processor_kwargs(settings.mm_processor_kwargs or {}, "--mm-processor-kwargs")
        pooling = found.find_pooling(settings)
        default_limits = pooling.image_limits if pooling else {}
        return replace(
            found,
            hf_overrides=settings.hf_overrides or {},
            image_limits={**default_limits, **kwargs.image_limits},
            pooling=pooling,
            assistant=None if pooling else _find_assistant(settings),
        )

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Checkpoint":
        """Opens a local folder, or downloads a hub repository's configs, tokenizer and template."""
        _refuse_gguf(name)
        folder = hub.find_folder(name, revision)
        adapter = None
        if (folder / ADAPTER_CONFIG).is_file():
            adapter = Adapter.read(name, folder)
            if not is_whole_model(name, folder):
                name, folder = adapter.find_base()
        if not (folder / "config.json").is_file():
            raise ConfigError(f"{name} has no config.json; give a transformers checkpoint.")
        return cls(name, folder, adapter)

    @property
    def is_assistant(self) -> bool:
        return self.read_json("config.json").get("model_type") in _ASSISTANT_TYPES

    def find_pooling(self, settings: Settings) -> PoolingConfig | None:
        config = self.read_json("config.json") | dict(settings.hf_overrides or {})
        return choose_pooling(self.name, config, self._find_pooler(), settings)

    def limit_context(self, max_positions: int) -> int:
        """Returns the model's context, given the positions that its config allows."""
        limit = self.pooling.max_seq_length if self.pooling else None
        return min(max_positions, limit or max_positions)

    def has_weights(self) -> bool:
        """Says whether `fetch_weights` surely has nothing to download."""
        if self.assistant and not self.assistant.has_weights():
            return False
        return not self.adapter and all(path.is_file() for path in self.weight_files())

    def fetch_weights(self) -> None:
        """Downloads the weight files that are missing, and none that the index does not name."""
        if self.adapter:
            self.adapter.fetch_weights()
        if self.assistant:
            self.assistant.fetch_weights()
        hub.fetch_files(self.name, self.folder, self._weight_names())

    def read_json(self, file: str) -> dict[str, Any]:
        """Returns a config file's contents, or an empty dict if the checkpoint has no such file."""
        source = overlay(self.folder, self.adapter.folder).get(file) if self.adapter else None
        if isinstance(source, str):
            return dict(json.loads(source))
        return read_json(source or self.folder / file, self.name)

    def weight_files(self) -> list[Path]:
        return [self.folder / file for file in self._weight_names()]

    def all_weight_files(self) -> list[Path]:
        """Returns the model's, and any adapter's."""
        adapter_files = [self.adapter.folder / ADAPTER_WEIGHTS] if self.adapter else []
        return self.weight_files() + adapter_files

    def check_weights(self) -> None:
        """Raises ConfigError, naming the file, unless each one's header agrees with its size."""
        read_headers(self.all_weight_files(), self.name)
        if self.assistant:
            self.assistant.check_weights()

    @contextmanager
    def pretrained_folder(self) -> Iterator[Path]:
        """Yields the folder for `from_pretrained`, in which an adapter's files replace the base's.

        transformers reads one folder, so that is a temporary one of links.
        """
        if not self.adapter:
            yield self.folder
            return
        with TemporaryDirectory(prefix="foveal-") as temporary:
            for file, source in overlay(self.folder, self.adapter.folder).items():
                path = Path(temporary, file)
                path.parent.mkdir(parents=True, exist_ok=True)
                if isinstance(source, str):
                    path.write_text(source, "utf-8")
                else:
                    path.symlink_to(source)
            yield Path(temporary)

    def _find_pooler(self) -> SentenceTransformersFiles | None:
        for owner in (self.adapter, self):
            if owner and (owner.folder / MODULES).is_file():
                return SentenceTransformersFiles(owner.name, owner.folder)
        return None

    def _weight_names(self) -> list[str]:
        if not (self.folder / _WEIGHTS).is_file():
            return self._read_index()
        # transformers prefers that file to any shards. But quantisers also make it one of several,
        # beside model_mtp.safetensors, and leave the original's index behind.
        with suppress(ConfigError):
            shards = self._read_index()
            if _WEIGHTS in shards:
                return [file for file in shards if hub.has_file(self.name, self.folder, file)]
        return [_WEIGHTS]

    def _read_index(self) -> list[str]:
        weight_map = read_json(self.folder / _INDEX, self.name).get("weight_map", {})
        if not isinstance(weight_map, dict) or not all(map(_is_shard, weight_map.values())):
            raise ConfigError(
                f"{_INDEX} of {self.name} does not map each weight to a safetensors file in its "
                "folder; download the checkpoint again."
            )
        return sorted(set(weight_map.values())) or [_WEIGHTS]


def is_whole_model(name: str, folder: Path) -> bool:
    """Says whether a folder has a config and weights, which are then the base of its adapter."""
    weights = (_WEIGHTS, "pytorch_model.bin")
    indexes = (_INDEX, "pytorch_model.bin.index.json")
    # Trainers also copy the base's index into an adapter's folder, without the shards.
    shards = [
        shard
        for index in indexes
        for shard in dict(read_json(folder / index, name).get("weight_map") or {}).values()
    ]
    has_weights = any(hub.has_file(name, folder, str(file)) for file in {*weights, *shards})
    return has_weights and (folder / "config.json").is_file()


def _find_assistant(settings: Settings) -> Checkpoint | None:
    """Returns the model of `--speculative-config`, if that is a Gemma 4 assistant."""
    config = settings.speculation
    if not (settings.may_use_drafter and config.model) or config.names_own_head(settings.model):
        return None
    found = Checkpoint.find(config.model, config.revision)
    return found if found.is_assistant else None


def _refuse_gguf(name: str) -> None:
    """Refuses a file or repository that is named as GGUF, or a folder with no other weights."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        suffixes = {path.suffix.lower() for path in folder.iterdir()}
        is_gguf = ".gguf" in suffixes and ".safetensors" not in suffixes
    else:
        is_gguf = bool(re.search(r"[-_.]gguf(:.*)?$", name, re.IGNORECASE))
    if is_gguf:
        raise ConfigError(
            f"{name} is in GGUF, llama.cpp's format, which foveal does not read; "
            f"{DOWNLOAD_INSTEAD}."
        )


def _is_shard(file: object) -> bool:
    if not isinstance(file, str) or not file.endswith(".safetensors"):
        return False
    return not file.startswith("/") and ".." not in PurePath(file).parts
