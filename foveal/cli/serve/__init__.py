"""Serve a model over OpenAI's and Anthropic's APIs."""

import argparse
import gc
import json
import logging
from dataclasses import fields
from pathlib import Path

from foveal.cli.flags import add_flags, add_model, option, read_settings
from foveal.cli.serve import logs
from foveal.cli.serve.config_file import read_config
from foveal.cli.serve.vllm_flags import add_vllm_flags, translate
from foveal.config.environment import idle_vllm_variables, read_vllm_variables
from foveal.config.settings import ServerSettings, Settings, flag
from foveal.errors import ConfigError
from foveal.utils import memory

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Check the arguments, print the settings and exit, without fetching the model.",
    )
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML file of flags, as vLLM's. The command line wins."
    )
    add_flags(parser, ServerSettings)
    add_flags(parser, Settings)
    add_vllm_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    _add_config(args)
    notes = _note_idle("variables", idle_vllm_variables())
    notes += _note_idle("flags", translate(args))
    fallbacks = read_vllm_variables()
    settings = read_settings(args, Settings, fallbacks)
    options = read_settings(args, ServerSettings, fallbacks)
    if args.dry_run:
        print("\n".join(_describe(settings, options) + notes))
        return 0
    logs.configure(options)
    for note in notes:
        logger.info(note)

    memory.leave_out_triton()
    gc.disable()  # until the server is ready, since imports create little garbage
    from foveal.engine.client import start_process

    # The engine has the most to import, so it does not wait for the web framework.
    engine_process = None if options.has_replicas else start_process()
    from foveal.api.server import serve
    from foveal.cli.loop import run_to_end
    from foveal.cluster import open_cluster
    from foveal.service.core import Service

    if options.has_replicas:
        run_to_end(serve(open_cluster(settings, options), options))
    else:
        service = Service(settings, owns_process=True, engine_process=engine_process)
        run_to_end(serve(service, options))
    return 0


def _add_config(args: argparse.Namespace) -> None:
    """Gives the flags that the command line lacks their values from --config."""
    path = option(args, "config", "")
    entries = read_config(path, args) if path else {}
    _find_swallowed_model(args, has_model=bool(args.model or entries.get("model")))
    if args.model_name:
        entries.pop("model", None)
    for name, value in entries.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def _find_swallowed_model(args: argparse.Namespace, has_model: bool) -> None:
    """Takes MODEL back from a flag before it that reads several words."""
    for host in args.allowed_media_domains or ():
        if Path(host, "config.json").is_file():
            raise ConfigError(f"--allowed-media-domains read {host} as a host; put MODEL first.")
    for words in (args.served_model_name or [], args.api_key or []):
        is_lacking = len(words) == 2 and not (args.model_name or has_model)
        if is_lacking and ("/" in words[1] or Path(words[1]).is_dir()):
            args.model_name = words.pop()


def _note_idle(what: str, names: list[str]) -> list[str]:
    return [f"These {what} of vLLM's have no effect here: {', '.join(names)}"] if names else []


def _describe(settings: Settings, options: ServerSettings) -> list[str]:
    lines = []
    for group in (settings, options):
        for setting in fields(group):
            value = getattr(group, setting.name)
            is_secret = setting.name == "api_key" and value
            shown = f"({len(value)} hidden)" if is_secret else json.dumps(value)
            lines.append(f"{flag(setting.name)} {shown}")
    template = settings.chat_template or "{"
    if "{" not in template and not Path(template).expanduser().is_file():
        lines.append(f"The file {template} is not here, and has to be when the server starts")
    return lines
