"""Serve a model over OpenAI's and Anthropic's APIs."""

import argparse
import gc
import json
import logging
from dataclasses import fields
from pathlib import Path

from foveal.cli import logs
from foveal.cli.flags import add_flags, add_model, read_settings
from foveal.cli.vllm_flags import add_vllm_flags, translate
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
    add_flags(parser, ServerSettings)
    add_flags(parser, Settings)
    add_vllm_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    _find_swallowed_model(args)
    idle = translate(args)
    settings, options = read_settings(args, Settings), read_settings(args, ServerSettings)
    note = f"These flags of vLLM's have no effect here: {', '.join(idle)}" if idle else None
    if args.dry_run:
        print(*_describe(settings, options), *filter(None, [note]), sep="\n")
        return 0
    logs.configure(options)
    if note:
        logger.info(note)

    memory.leave_out_triton()
    gc.disable()  # until the server is ready, since imports create little garbage
    from foveal.api.server import serve
    from foveal.cli.loop import run_to_end
    from foveal.cluster import open_cluster
    from foveal.service.core import Service

    if options.has_replicas:
        run_to_end(serve(open_cluster(settings, options), options))
    else:
        run_to_end(serve(Service(settings, owns_process=True), options))
    return 0


def _find_swallowed_model(args: argparse.Namespace) -> None:
    """Takes MODEL back from a flag before it that reads several words."""
    for host in args.allowed_media_domains or ():
        if Path(host, "config.json").is_file():
            raise ConfigError(f"--allowed-media-domains read {host} as a host; put MODEL first.")
    for words in (args.served_model_name or [], args.api_key or []):
        is_lacking = len(words) == 2 and not (args.model_name or args.model)
        if is_lacking and ("/" in words[1] or Path(words[1]).is_dir()):
            args.model_name = words.pop()


def _describe(settings: Settings, options: ServerSettings) -> list[str]:
    lines = []
    for group in (settings, options):
        for setting in fields(group):
            value = getattr(group, setting.name)
            shown = (
                f"({len(value)} hidden)"
                if setting.name == "api_key" and value
                else json.dumps(value)
            )
            lines.append(f"{flag(setting.name)} {shown}")
    template = settings.chat_template or "{"
    if "{" not in template and not Path(template).expanduser().is_file():
        lines.append(f"The file {template} is not here, and has to be when the server starts")
    return lines
