"""Answer a file of requests in OpenAI's batch format. The same command resumes after a kill."""

import argparse
import os
import sys
from contextlib import ExitStack, closing
from dataclasses import fields
from pathlib import Path

from foveal.cli.flags import add_flags, option, read_settings
from foveal.config.kinds import COUNT
from foveal.config.settings import ServerSettings, Settings, flag
from foveal.errors import ConfigError

_USUAL_CONCURRENCY = 16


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
    add("--server", metavar="URL", help="Ask this server, in place of loading the model.")
    add("--api-key", metavar="KEY", help="For that server.")
    add("--concurrency", metavar="N", help=f"Requests at once. Default: {_USUAL_CONCURRENCY}.")
    add_flags(parser, ServerSettings, ("served_model_name",))
    add_flags(parser, Settings)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.cli.batch.batch_job import BatchJob
    from foveal.cli.batch.replies import Replies
    from foveal.cli.client import Target
    from foveal.cli.jsonl import JsonLines
    from foveal.cli.loop import run_to_end

    concurrency = COUNT.read(option(args, "concurrency", _USUAL_CONCURRENCY), "--concurrency")
    server = option(args, "server", "")
    _check_flags(args, server)
    with ExitStack() as stack:
        lines = stack.enter_context(closing(JsonLines(args.input_file, "--input-file")))
        if os.path.exists(args.output_file) and os.path.samefile(args.input_file, args.output_file):
            raise ConfigError("-i and -o name the same file; give another for the replies.")
        replies = stack.enter_context(closing(Replies(args.output_file)))
        job = BatchJob(lines, replies, concurrency)
        if server:
            run_to_end(job.run_on_server(Target(server, api_key=option(args, "api_key", ""))))
        else:
            options = ServerSettings(
                served_model_name=args.served_model_name, response_store_bytes=0
            )
            run_to_end(job.run_locally(read_settings(args, Settings), options))
    counts = job.counts
    others = [f", {counts[name]:,} {name}" for name in ("done before", "failed") if counts[name]]
    print(f"{counts['answered']:,} answered{''.join(others)}.", file=sys.stderr)
    return int(counts["failed"] > 0)


def _check_flags(args: argparse.Namespace, server: str) -> None:
    if not server:
        if args.api_key or args.server is not None:
            raise ConfigError("--api-key goes with --server, which takes a URL.")
        return
    for name in ["served_model_name", *(setting.name for setting in fields(Settings))]:
        if getattr(args, name) is not None:
            raise ConfigError(f"{flag(name)} is the server's to set; leave it out with --server.")
