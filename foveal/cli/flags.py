"""Makes flags from the settings' declarations, and reads flags and variables back into them."""

import argparse
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import Field, fields
from typing import Any, TypeVar

from foveal.config.environment import read_variable, split_list
from foveal.config.kinds import SWITCH, Kind
from foveal.config.settings import ServerSettings, Settings, flag, variable
from foveal.errors import ConfigError

AnySettings = TypeVar("AnySettings", Settings, ServerSettings)

VARIABLES_NOTE = "A setting such as --max-model-len is also read from FOVEAL_MAX_MODEL_LEN."
_SHORT = {"tensor_parallel_size": ["-tp"], "data_parallel_size": ["-dp"], "quantization": ["-q"]}


def describe_setting(setting: Field[Any]) -> str:
    description: str = setting.metadata["help"]
    default = setting.metadata["shown"]
    return f"{description} Default: {default}." if default else description


def add_flags(
    parser: argparse.ArgumentParser,
    settings: type[AnySettings],
    only: Collection[str] = (),
    without: Collection[str] = (),
) -> None:
    """Adds a flag for every setting, with vLLM's short names, or for `only` those named."""
    for setting in fields(settings):
        if setting.name in without:
            continue
        if not only:
            add_flag(parser, setting, describe_setting(setting), _SHORT.get(setting.name, ()))
        elif setting.name in only:
            add_flag(parser, setting, describe_setting(setting))
    parser.epilog = VARIABLES_NOTE


def add_flag(
    parser: "argparse._ActionsContainer",
    setting: Field[Any],
    description: str | None,
    short_names: Sequence[str] = (),
) -> None:
    kind = setting.metadata["kind"]
    options: dict[str, Any] = {"metavar": kind.metavar}
    if kind is SWITCH:
        options = {"action": argparse.BooleanOptionalAction}
    elif isinstance(setting.default, tuple):
        options |= {"action": "extend", "nargs": "+"}
    elif kind.takes_several:
        options["nargs"] = "+"
    parser.add_argument(*short_names, flag(setting.name), help=description, **options)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [options]"
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="The same as --model.")


def read_settings(
    args: argparse.Namespace,
    settings: type[AnySettings],
    fallbacks: Mapping[str, object] | None = None,
) -> AnySettings:
    """Builds settings from a command's flags, or else their variables, or else `fallbacks`."""
    model = getattr(args, "model_name", None)
    if model:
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


def read_option(args: argparse.Namespace, name: str, kind: Kind, default: object) -> Any:
    """Returns `option`'s text as a value of its kind."""
    return kind.read(option(args, name, default), flag(name))
