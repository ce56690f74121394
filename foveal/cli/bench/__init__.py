"""Load any OpenAI-compatible server, and print its latencies, rates and failures."""

import argparse
import json
import os
import sys
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from foveal.cli.flags import option, read_option
from foveal.cli.terminal import for_stdout
from foveal.config.kinds import COUNT, SECONDS, Kind, one_of
from foveal.config.settings import DEFAULT_PROMPT, flag
from foveal.errors import ConfigError

_IMAGE_SIZE = Kind(
    "WxH",
    "a size such as 640x480, at most 10000 on a side",
    lambda text: tuple(map(int, text.lower().split("x"))),
    lambda size: len(size) == 2 and all(0 < side <= 10_000 for side in size),
)
_FOR_IMAGES = {  # name: its kind, default and help
    "image_size": (_IMAGE_SIZE, "640x480", "Their size."),
    "prompt": (Kind("TEXT", "text", str), DEFAULT_PROMPT, "What to ask about each."),
    "detail": (one_of("low", "high", "auto"), "auto", "Their detail."),
    "max_tokens": (COUNT, 64, "The length of every answer."),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", nargs="?", metavar="URL", help="Default: FOVEAL_SERVER, or http://127.0.0.1:8000.")
    add("--requests", metavar="FILE", help="A JSONL file of chat requests, in place of images.")
    add("--num-requests", metavar="N", help="Default: 8, or the file's. A file is repeated.")
    add("--concurrency", metavar="N", help="Requests open at once. Default: 1.")
    add("--model", metavar="NAME", help="Default: the server's first that can answer.")
    add("--api-key", metavar="KEY", help="Sent as a bearer token.")
    add("--timeout", metavar="SECONDS", help="For one request. Default: 600.")
    add("--json", action="store_true", help="Print the figures as JSON.")
    images = parser.add_argument_group("generated images")
    for name, (kind, default, text) in _FOR_IMAGES.items():
        images.add_argument(flag(name), metavar=kind.metavar, help=f"{text} Default: {default}")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from foveal.cli.bench import load, report
    from foveal.cli.client.http import Target
    from foveal.cli.loop import run_to_end

    target = Target(
        url=option(args, "url", os.environ.get("FOVEAL_SERVER") or "http://127.0.0.1:8000"),
        model=args.model,  # FOVEAL_MODEL is a checkpoint to load, which need not be its served name
        api_key=option(args, "api_key", ""),
        timeout=read_option(args, "timeout", SECONDS, 600),
    )
    concurrency = read_option(args, "concurrency", COUNT, 1)
    bodies = _make_requests(args)
    with tqdm(total=len(bodies), disable=not sys.stderr.isatty(), leave=False) as bar:
        outcomes, seconds = run_to_end(load.send_all(target, bodies, concurrency, bar.update))
    summary = report.summarise(outcomes, seconds)
    print(json.dumps(summary) if args.json else for_stdout(report.as_text(summary)))
    return 1 if summary["failures"] else 0


def _make_requests(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Makes all the request bodies in advance, so that making them is not timed."""
    from foveal.cli.bench import workloads

    path = option(args, "requests", "")
    if path:
        for name in _FOR_IMAGES:
            if getattr(args, name) is not None:
                raise ConfigError(f"{flag(name)} is for generated images; leave out --requests.")
        bodies = workloads.read_requests(Path(path))
        count = read_option(args, "num_requests", COUNT, len(bodies))
        return list(islice(cycle(bodies), count))
    options = {
        name: read_option(args, name, kind, default)
        for name, (kind, default, _) in _FOR_IMAGES.items()
    }
    count = read_option(args, "num_requests", COUNT, 8)
    return [workloads.new_question(**options) for _ in range(count)]
