"""Find photos, PDF pages and moments in videos, by words or by a picture."""

import argparse
import os

from foveal.cli import asking
from foveal.cli.flags import read_option, read_settings
from foveal.config.kinds import COUNT
from foveal.config.settings import Settings
from foveal.errors import ConfigError

MODEL = "google/embeddinggemma-2"
# The files are the user's own, and a video is sent to the model a frame at a time.
_FALLBACKS = {"model": MODEL, "max_image_bytes": "1GiB"}
_DEFAULT_TOP = 10
_DEFAULT_CONCURRENCY = 4


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (WORDS | --like FILE) FOLDER... [options]"
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="WORDS FOLDER",
        help="What to look for, in quotes, and then the folders or files to look in.",
    )
    add("--like", metavar="FILE", help="Look for what resembles this picture, in place of WORDS.")
    add("-n", "--top", metavar="N", help=f"How many matches to show. Default: {_DEFAULT_TOP}.")
    add("--json", action="store_true", help="Print each match as a line of JSON.")
    add("--html", metavar="FILE", help="Also write the matches as a sheet of thumbnails.")
    add("--index", metavar="FILE", help="Default: one for each model, in ~/.cache/foveal/search.")
    add("--concurrency", metavar="N", help=f"Pictures at once. Default: {_DEFAULT_CONCURRENCY}.")
    asking.add_model_or_server(parser, default_model=MODEL)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.cli.files import check_writable
    from foveal.cli.loop import run_to_end
    from foveal.cli.search.command import Command

    words, folders = _read_positionals(args)
    if args.like is not None:
        asking.check_input(args.like)
    if args.html is not None:
        check_writable(args.html, "--html")
        if os.path.exists(args.html) and not args.html.lower().endswith((".html", ".htm")):
            raise ConfigError(f"--html {args.html} would replace that file; name an .html file.")
    if args.index is not None:
        check_writable(args.index, "--index")
        if args.html and os.path.realpath(args.html) == os.path.realpath(args.index):
            raise ConfigError("--html and --index name one file; give each its own.")
    command = Command(
        words=words,
        like=args.like,
        folders=folders,
        num_matches=read_option(args, "top", COUNT, _DEFAULT_TOP),
        prints_json=args.json,
        sheet_path=args.html,
        index_path=args.index,
        concurrency=read_option(args, "concurrency", COUNT, _DEFAULT_CONCURRENCY),
        settings=read_settings(args, Settings, _FALLBACKS),
        server=asking.read_server(args, capabilities=["embedding", "vision"]),
    )
    return run_to_end(command.run())


def _read_positionals(args: argparse.Namespace) -> tuple[str | None, list[str]]:
    """Returns the words, unless --like stands for them, and the folders."""
    has_words = args.like is None
    folders = args.inputs[1:] if has_words else args.inputs
    if not folders:
        raise ConfigError('Give the words and then a folder, as in: foveal search "a cat" photos')
    if has_words and not args.inputs[0].strip():
        raise ConfigError("WORDS is empty; say what to look for.")
    if has_words and os.path.isfile(args.inputs[0]) and os.path.splitext(args.inputs[0])[1]:
        raise ConfigError(f"{args.inputs[0][:200]} is a file, and not words; put --like before it.")
    for folder in folders:
        if folder == "-" or not os.path.exists(os.path.expanduser(folder)):
            remedy = "put several words in quotes" if has_words else "give no words with --like"
            raise ConfigError(f"{folder[:200]} is no folder or file; check the path, and {remedy}.")
    return args.inputs[0] if has_words else None, folders
