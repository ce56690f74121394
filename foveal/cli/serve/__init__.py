"""Serve models over OpenAI's, Anthropic's and Ollama's APIs."""

import argparse
import gc
import json
import logging
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from foveal.cli.flags import add_flags, option, read_settings
from foveal.cli.serve import logs
from foveal.cli.serve.config_file import read_config
from foveal.cli.serve.loras import add_listed_loras, check_loras
from foveal.cli.serve.named_models import ConfigEntries, read_models
from foveal.cli.serve.vllm_flags import add_vllm_flags, translate
from foveal.config.environment import check_lora_switch, idle_vllm_variables, read_vllm_variables
from foveal.config.named_model import NamedModel
from foveal.config.settings import ServerSettings, Settings, flag
from foveal.errors import ConfigError
from foveal.utils import memory

if TYPE_CHECKING:
    from foveal.service.catalog.base import Catalog

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL...] [options]"
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="MODEL",
        help="Hub names or folders. Of several, the first loads now and the others on demand.",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Check the arguments, print the settings and exit, without fetching the model.",
    )
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML file of flags, as vLLM's, and of each model's own."
    )
    add_flags(parser, ServerSettings)
    add_flags(parser, Settings)
    add_vllm_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    listed = _add_config(args)
    notes = _note_idle("variables", idle_vllm_variables())
    notes += _note_idle("flags", translate(args))
    fallbacks = read_vllm_variables()
    options = read_settings(args, ServerSettings, fallbacks)
    models = read_models(args, listed, options, fallbacks)
    options = add_listed_loras(options, listed, models)
    check_lora_switch(options.allowed_lora_path)
    check_loras(options, models)
    if args.dry_run:
        print("\n".join(_describe(models, options) + notes))
        return 0
    logs.configure(options)
    for note in notes:
        logger.info(note)

    memory.leave_out_triton()
    gc.disable()  # until the server is ready, since imports create little garbage
    catalog = _open_catalog(models, options)
    if any(model.settings.enable_lora for model in models):
        from foveal.service.loras.catalog import LoraCatalog

        catalog = LoraCatalog(catalog, models, options)
    from foveal.api.server import serve
    from foveal.cli.loop import run_to_end

    run_to_end(serve(catalog, options))
    return 0


def _open_catalog(models: list[NamedModel], options: ServerSettings) -> "Catalog":
    """Also starts the engine's process, whose imports are too long to wait for the server's."""
    if len(models) > 1 or options.idle_timeout:
        from foveal.service.catalog.manager import ModelManager

        manager = ModelManager(models, options)
        manager.warm()
        return manager

    from foveal.engine.client import start_process

    engine_process = None if options.has_replicas else start_process()
    from foveal.cluster import open_cluster
    from foveal.service.catalog.single import SingleModel
    from foveal.service.core import Service

    (model,) = models
    if options.has_replicas:
        return SingleModel(open_cluster(model.settings, options), model.names)
    service = Service(model.settings, owns_process=True, engine_process=engine_process)
    return SingleModel(service, model.names)


def _add_config(args: argparse.Namespace) -> list[ConfigEntries]:
    """Gives the flags that the command line lacks their values from --config.

    It returns each model's own entries, or none if `--model` is to name the only one.
    """
    path = option(args, "config", "")
    entries, listed = read_config(path, args) if path else ({}, [])
    _find_swallowed_model(args, has_model=bool(args.model or entries.get("model") or listed))
    if args.model and args.inputs not in ([], [args.model]):
        raise ConfigError("MODEL and --model name two models; list them all as MODEL.")
    if args.inputs or args.model:
        names = args.inputs or [args.model]
        listed = [_find_entries(name, listed) for name in names]
    for name, value in entries.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    return listed


def _find_entries(model: str, listed: list[ConfigEntries]) -> ConfigEntries:
    """Returns what --config has for a model that the command line names."""
    return next((entries for entries in listed if entries["model"] == model), {"model": model})


def _find_swallowed_model(args: argparse.Namespace, has_model: bool) -> None:
    """Takes MODEL back from a flag before it that reads several words."""
    for host in args.allowed_media_domains or ():
        if Path(host, "config.json").is_file():
            raise ConfigError(f"--allowed-media-domains read {host} as a host; put MODEL first.")
    for words in (args.served_model_name or [], args.api_key or []):
        is_lacking = len(words) == 2 and not (args.inputs or has_model)
        if is_lacking and ("/" in words[1] or Path(words[1]).is_dir()):
            args.inputs = [words.pop()]
    modules = args.lora_modules or []
    ends_with_model = len(modules) > 1 and "=" not in modules[-1] and "{" not in modules[-1]
    if ends_with_model and not (args.inputs or has_model):
        args.inputs = [modules.pop()]


def _note_idle(what: str, names: list[str]) -> list[str]:
    return [f"These {what} of vLLM's have no effect here: {', '.join(names)}"] if names else []


def _describe(models: list[NamedModel], options: ServerSettings) -> list[str]:
    """Lists the first model's settings and the server's, and how each other model's differ."""
    first = _list_flags(models[0].settings)
    lines = first + _list_flags(options)
    if len(models) > 1:
        for model in models:
            changes = [line for line in _list_flags(model.settings) if line not in first]
            lines.append(f"Served as {', '.join(model.names)}: {' '.join(changes) or first[0]}")
    for model in models:
        template = model.settings.chat_template or "{"
        if "{" not in template and not Path(template).expanduser().is_file():
            lines.append(f"The file {template} is not here, and has to be when the server starts")
    return lines


def _list_flags(group: Settings | ServerSettings) -> list[str]:
    lines = []
    for setting in fields(group):
        value = getattr(group, setting.name)
        is_secret = setting.name == "api_key" and value
        shown = f"({len(value)} hidden)" if is_secret else json.dumps(value)
        lines.append(f"{flag(setting.name)} {shown}")
    return lines
