"""Gives each of the server's models its names and settings, from the flags and from --config."""

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence

from foveal.cli.flags import read_settings
from foveal.config.named_model import NamedModel
from foveal.config.settings import ServerSettings, Settings
from foveal.errors import ConfigError

ConfigEntries = Mapping[str, object]  # one model's own flags, by their names in the arguments


def read_models(
    args: argparse.Namespace,
    listed: Sequence[ConfigEntries],
    options: ServerSettings,
    fallbacks: Mapping[str, object],
) -> list[NamedModel]:
    """Returns the `listed` models, or else the one that the flags name.

    A model's own entries win over the flags, which are for all.
    """
    listed = listed or [{}]
    shared_names = _divide_names(options.served_model_name, len(listed))
    models = []
    for entries, names in zip(listed, shared_names, strict=True):
        model_args = argparse.Namespace(**{**vars(args), **entries})
        try:
            settings = read_settings(model_args, Settings, fallbacks)
        except ConfigError as error:
            if len(listed) == 1:
                raise
            raise ConfigError(f"{model_args.model}: {error}") from None
        if entries.get("served_model_name"):
            if names:
                raise ConfigError("served-model-name is given for all models and for one; use one.")
            names = tuple(model_args.served_model_name)
        models.append(NamedModel(names or (settings.model,), settings))
    _check(models, options)
    return models


def _divide_names(names: tuple[str, ...] | None, num_models: int) -> list[tuple[str, ...]]:
    """Gives one model all of the names, and several models one each."""
    if not names or num_models == 1:
        return [names or ()] * num_models
    if len(names) != num_models:
        raise ConfigError(
            f"--served-model-name must have a name for each of the {num_models} models, and has "
            f"{len(names)}; give them in order, or name each model in --config."
        )
    return [(name,) for name in names]


def _check(models: list[NamedModel], options: ServerSettings) -> None:
    counts = Counter(name for model in models for name in set(model.names))
    name, count = counts.most_common(1)[0]
    if count > 1:
        raise ConfigError(f"Two models are named {name}; give each its own --served-model-name.")
    if len(models) > 1 and options.has_replicas:
        raise ConfigError("Replicas serve one model; give one, or leave the replicas' flags out.")
