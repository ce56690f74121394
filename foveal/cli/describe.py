"""Describe images and the pages of documents, or answer a question about each."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.cli.flags import add_flags, option, read_settings
from foveal.config.kinds import COUNT, one_of
from foveal.config.settings import DEFAULT_PROMPT, Settings, flag
from foveal.errors import ConfigError, RequestError
from foveal.utils import validation

if TYPE_CHECKING:
    from foveal.cli.batch.sidecars import Sidecars
    from foveal.cli.client import Target
    from foveal.protocol.chat import Detail

_PROCESSOR_SETTINGS = (
    "chat_template",
    "revision",
    "mm_processor_kwargs",
    "default_chat_template_kwargs",
)
PROMPT_SETTINGS = (
    *("model", "max_image_tokens", "max_image_bytes", "max_image_pixels", "media_timeout"),
    *_PROCESSOR_SETTINGS,
)
_ENGINE_SETTINGS = (
    *("device", "dtype", "kernels", "enforce_eager", "max_model_len", "max_num_batched_tokens"),
    *("kv_cache_tokens", "gpu_memory_utilization", "engine_timeout", "load_format", "quantization"),
    *("kv_cache_dtype", "num_speculative_tokens"),
)
_DEFAULT_MAX_TOKENS = 512  # a small model can repeat itself until the context is full
_DEFAULT_CONCURRENCY = 16


def add_question(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", help=f'What to ask. Default: "{DEFAULT_PROMPT}"')
    parser.add_argument(
        "--detail",
        metavar="low|high|auto",
        help="low shows the model one small tile, which is many times quicker. Default: auto.",
    )


def read_detail(args: argparse.Namespace) -> "Detail":
    detail: Detail = one_of("low", "high", "auto").read(option(args, "detail", "auto"), "--detail")
    return detail


def check_input(source: str) -> None:
    """Raises if a source is missing, so that this is found before the model loads."""
    from foveal.cli.batch.inputs import STDIN
    from foveal.protocol.chat import is_link

    if source == STDIN and sys.stdin.isatty():
        raise RequestError("- reads an image from standard input, but nothing is piped in.")
    if source != STDIN and not is_link(source) and not os.path.exists(os.path.expanduser(source)):
        raise RequestError("no such file. Give an image's path or link, or -.", param=source[:200])


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s IMAGE... [-p PROMPT] [options]"
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE", help="An image, a PDF, a folder, a link, or -.")
    add_question(parser)
    add("--max-tokens", metavar="N", help=f"Longest answer. Default: {_DEFAULT_MAX_TOKENS}.")
    add("--schema", metavar="FILE", help="A JSON schema that every answer is held to.")
    add("--pages", metavar="1-3,7", help="The pages of each PDF or TIFF. Default: all.")
    add("-o", "--output", metavar="FILE", help="Add a JSON line for each item; skip those it has.")
    add("--sidecar", action="store_true", help="Write NAME.txt beside each image that has none.")
    add("--overwrite", action="store_true", help="With --sidecar, replace the existing ones too.")
    add("--concurrency", metavar="N", help=f"Items at once. Default: {_DEFAULT_CONCURRENCY}.")
    add("--server", metavar="URL", help="Ask a running server, and load no model.")
    add("--api-key", metavar="KEY", help="That server's key.")
    add_flags(parser, Settings, PROMPT_SETTINGS + _ENGINE_SETTINGS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.cli.batch.command import Command
    from foveal.cli.batch.inputs import STDIN, Pages, find_sources
    from foveal.cli.batch.question import Question
    from foveal.cli.loop import run_to_end

    settings, first = read_settings(args, Settings), args.images[0]
    question = Question(
        option(args, "prompt", DEFAULT_PROMPT),
        read_detail(args),
        COUNT.read(option(args, "max_tokens", _DEFAULT_MAX_TOKENS), "--max-tokens"),
        settings.max_image_tokens,
        None if args.schema is None else _read_schema(args.schema),
    )
    if args.output == "":
        raise ConfigError("--output is empty; give a file, or -.")
    is_one = len(args.images) == 1 and not os.path.isdir(os.path.expanduser(first))
    is_lone = is_one and args.output is None and not args.sidecar
    if is_lone or STDIN in args.images:
        check_input(first if is_lone else STDIN)
    if not (sources := find_sources(args.images)):
        raise ConfigError(f"There are no images or PDFs in {', '.join(args.images)}.")
    pages = Pages() if args.pages is None else Pages.read(args.pages)
    concurrency = COUNT.read(option(args, "concurrency", _DEFAULT_CONCURRENCY), "--concurrency")
    outputs = args.output, _read_sidecars(args, sources)
    server = _read_server(args)
    command = Command(sources, is_lone, question, settings, server, pages, *outputs, concurrency)
    return run_to_end(command.run())


def _read_schema(path: str) -> dict[str, Any]:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"--schema {path} cannot be read ({error.strerror}).") from None
    return validation.json_object(validation.parse_json(data, "--schema"), "--schema")


def _read_sidecars(args: argparse.Namespace, sources: list[str]) -> "Sidecars | None":
    from foveal.cli.batch.inputs import STDIN
    from foveal.cli.batch.sidecars import Sidecars
    from foveal.protocol.chat import is_link

    if args.overwrite and not args.sidecar:
        raise ConfigError("--overwrite goes with --sidecar; to start --output anew, delete it.")
    if args.sidecar and any(source == STDIN or is_link(source) for source in sources):
        raise ConfigError("--sidecar needs local files, not a link or -; use --output.")
    return Sidecars(sources, args.overwrite) if args.sidecar else None


def _read_server(args: argparse.Namespace) -> "Target | None":
    from foveal.cli.client import Target

    if not (url := option(args, "server", "")):
        if args.api_key or args.server is not None:
            raise ConfigError("--api-key goes with --server, which takes a URL.")
        return None
    for name in (*_PROCESSOR_SETTINGS, *_ENGINE_SETTINGS):
        if getattr(args, name) is not None:
            raise ConfigError(f"{flag(name)} cannot be used with --server; set it on the server.")
    return Target(url, args.model, option(args, "api_key", ""))
