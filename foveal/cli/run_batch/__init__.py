"""Answer a file of requests in OpenAI's batch format. The same command resumes after a kill."""

import argparse
import os
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path

from foveal.cli import asking
from foveal.cli.flags import add_flags, read_option, read_settings
from foveal.config.kinds import COUNT
from foveal.config.settings import LORA_SETTINGS, ServerSettings, Settings
from foveal.errors import ConfigError

_DEFAULT_CONCURRENCY = 16
# The settings of the routes that a model in this process is reached through.
_ROUTE_SETTINGS = ("served_model_name", "max_body_bytes", "max_json_depth")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -i FILE -o FILE [--server URL] [options]"
    add = parser.add_argument
    add("-i", "--input-file", required=True, type=Path, metavar="FILE", help="The requests.")
    add(
        "-o",
        "--output-file",
        required=True,
        metavar="FILE",
        help="The replies, or - to print them.",
    )
    add("--concurrency", metavar="N", help=f"Requests at once. Default: {_DEFAULT_CONCURRENCY}.")
    asking.add_server(parser)
    add_flags(parser, ServerSettings, _ROUTE_SETTINGS)
    add_flags(parser, Settings, without=LORA_SETTINGS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.cli.jsonl import JsonLines
    from foveal.cli.loop import run_to_end
    from foveal.cli.run_batch.job import BatchJob
    from foveal.cli.run_batch.replies import Replies

    concurrency = read_option(args, "concurrency", COUNT, _DEFAULT_CONCURRENCY)
    setting_names = [
        setting.name for setting in fields(Settings) if setting.name not in LORA_SETTINGS
    ]
    if args.server and args.model:
        raise ConfigError("--model cannot be used with --server; name the model in each request.")
    server = asking.read_server(args, [*_ROUTE_SETTINGS, *setting_names])
    settings = Settings() if server else read_settings(args, Settings)
    options = _read_route_settings(args)
    with closing(JsonLines(args.input_file, "--input-file")) as lines:
        if os.path.exists(args.output_file) and os.path.samefile(args.input_file, args.output_file):
            raise ConfigError("-i and -o name the same file; give another for the replies.")
        with closing(Replies(args.output_file)) as replies:
            job = BatchJob(lines, replies)
            return run_to_end(job.run(settings, options, server, concurrency))


def _read_route_settings(args: argparse.Namespace) -> ServerSettings:
    limits = argparse.Namespace(
        max_body_bytes=args.max_body_bytes, max_json_depth=args.max_json_depth
    )
    options = read_settings(limits, ServerSettings)
    return replace(options, served_model_name=args.served_model_name, response_store_bytes=0)
