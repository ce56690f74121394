"""Makes flags from the settings' declarations, and reads flags and variables back into them."""

import argparse
import os
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from foveal.config.environment import read_variable, split_list
from foveal.config.kinds import SWITCH
from foveal.config.settings import flag, variable
from foveal.errors import ConfigError

_SHORT = {"tensor_parallel_size": ["-tp"], "data_parallel_size": ["-dp"], "quantization": ["-q"]}


def describe_setting(setting: Any) -> str:
    shown = setting.metadata["shown"]
    return str(setting.metadata["help"] + (f" Default: {shown}." if shown else ""))


def add_flags(parser: argparse.ArgumentParser, settings: Any, only: Collection[str] = ()) -> None:
    for setting in fields(settings):
        if only and setting.name not in only:
            continue
        kind = setting.metadata["kind"]
        options: dict[str, Any] = {"metavar": kind.metavar}
        if kind is SWITCH:
            options = {"action": argparse.BooleanOptionalAction}
        elif isinstance(setting.default, tuple):
            options |= {"action": "extend", "nargs": "+"}
        elif kind.takes_several:
            options["nargs"] = "+"
        names = [*(() if only else _SHORT.get(setting.name, ())), flag(setting.name)]
        parser.add_argument(*names, help=describe_setting(setting), **options)
    parser.epilog = "A setting such as --max-model-len is also read from FOVEAL_MAX_MODEL_LEN."


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [options]"
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="The same as --model.")


def read_settings(
    args: argparse.Namespace, settings: Any, fallbacks: Mapping[str, object] | None = None
) -> Any:
    """Builds settings from a command's flags, or else their variables, or else `fallbacks`."""
    if model := getattr(args, "model_name", None):
        if args.model not in (None, model):
            raise ConfigError("MODEL and --model name two models; give one of them.")
        args.model = model
    values = {}
    for setting in fields(settings):
        if not hasattr(args, setting.name):
            continue
        value = getattr(args, setting.name)
        if value is None:
            value = read_variable(setting)
        if value is None and fallbacks:
            value = fallbacks.get(setting.name)
        if value is not None:
            values[setting.name] = value
    return settings(**values)


def option(args: argparse.Namespace, name: str, default: object) -> str:
    """Returns the value of a flag that is no setting, or else its variable's, or the default."""
    value = getattr(args, name)
    if value is not None:
        return str(value)
    text = os.environ.get(variable(name))
    if text and name == "api_key":  # a server takes any key of this list, and a client sends one
        return split_list(text, variable(name))[0]
    return text or str(default)
