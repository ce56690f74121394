"""Describe images, videos and the pages of documents, or answer a question about each."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.cli import asking
from foveal.cli.asking import add_question, check_input
from foveal.cli.flags import option, read_option, read_settings
from foveal.config.kinds import COUNT
from foveal.config.settings import DEFAULT_PROMPT, DESCRIPTION_PROMPT, Settings, flag
from foveal.errors import ConfigError
from foveal.utils import validation

if TYPE_CHECKING:
    from foveal.cli.batch.question import Question
    from foveal.cli.describe.sidecars import Sidecars
    from foveal.cli.describe.table import Table

_DEFAULT_MAX_TOKENS = 512  # a small model can repeat itself until the context is full
_DEFAULT_CONCURRENCY = 16
_CHOICE_PROMPT = "What is in this image?"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s IMAGE... [-p PROMPT] [options]"
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="IMAGE",
        help="An image, a PDF, a video, a folder, a link, or -.",
    )
    add_question(parser)
    add("--prompt-file", metavar="FILE", help="Read the prompt from this file.")
    add("--together", action="store_true", help="Ask one question about all of the images.")
    add("--max-tokens", metavar="N", help=f"Longest answer. Default: {_DEFAULT_MAX_TOKENS}.")
    add("--schema", metavar="FILE", help="A JSON schema that every answer is held to.")
    add(
        "--choice",
        action="append",
        metavar="TEXT",
        help="An answer to pick from. Give two or more.",
    )
    add("--pages", metavar="1-3,7", help="The pages of each PDF or TIFF. Default: all.")
    add("-o", "--output", metavar="FILE", help="Add a JSON line for each item; skip those it has.")
    add("--retry-cut", action="store_true", help="Ask again where --output has a cut answer.")
    add("--csv", metavar="FILE", help="Write a table for a spreadsheet, with a row for each item.")
    add("--sidecar", action="store_true", help="Write NAME.txt beside each image that has none.")
    add("--overwrite", action="store_true", help="With --sidecar, replace the existing ones too.")
    add("--concurrency", metavar="N", help=f"Items at once. Default: {_DEFAULT_CONCURRENCY}.")
    asking.add_system_and_sampling(parser)
    asking.add_model_or_server(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.cli.batch.inputs import STDIN, Pages
    from foveal.cli.describe.command import Command
    from foveal.cli.loop import run_to_end

    settings = read_settings(args, Settings)
    first = args.inputs[0]
    prompt = _read_prompt(args)
    question = _read_question(args, prompt, settings)
    has_outputs = _check_outputs(args)
    is_one = len(args.inputs) == 1 and not os.path.isdir(os.path.expanduser(first))
    is_lone = is_one and not has_outputs
    if is_lone or STDIN in args.inputs:
        check_input(first if is_lone else STDIN)
    sources, skipped_note = _find_sources(args)
    command = Command(
        sources=sources,
        skipped_note=skipped_note,
        is_lone=is_lone,
        is_together=args.together,
        question=question,
        has_default_prompt=prompt is None and not question.choices,
        has_default_length=not option(args, "max_tokens", ""),
        settings=settings,
        server=asking.read_server(args, capabilities=["completion", "vision"]),
        pages=Pages() if args.pages is None else Pages.read(args.pages),
        output=args.output,
        retries_cut=args.retry_cut,
        sidecars=_read_sidecars(args, sources),
        table=_read_table(args, sources, question.schema),
        concurrency=read_option(args, "concurrency", COUNT, _DEFAULT_CONCURRENCY),
    )
    return run_to_end(command.run())


def _read_question(args: argparse.Namespace, prompt: str | None, settings: Settings) -> "Question":
    from foveal.cli.batch.question import Question

    choices = _read_choices(args)
    if prompt is None and choices:
        prompt = _CHOICE_PROMPT
    elif prompt is None:
        prompt = DEFAULT_PROMPT if args.schema else DESCRIPTION_PROMPT
    max_tokens = option(args, "max_tokens", "") or _DEFAULT_MAX_TOKENS
    return Question(
        prompt=prompt,
        detail=asking.read_detail(args),
        max_tokens=COUNT.read(max_tokens, "--max-tokens"),
        max_image_tokens=settings.max_image_tokens,
        schema=None if args.schema is None else _read_schema(args.schema),
        system=args.system,
        sampling=asking.read_sampling(args),
        choices=choices,
    )


def _read_choices(args: argparse.Namespace) -> tuple[str, ...]:
    from foveal.protocol.questions import Option, check_options

    if args.choice is None:
        return ()
    idle = [name for name in ("schema", "max_tokens", "retry_cut") if getattr(args, name)]
    idle += asking.read_sampling(args)
    if idle:
        raise ConfigError(f"{flag(idle[0])} has no effect with --choice; leave one out.")
    choices = tuple(validation.string(choice, "--choice").strip() for choice in args.choice)
    if len(choices) == 1:
        raise ConfigError("--choice needs two or more, as in --choice cat --choice dog.")
    check_options([Option(choice) for choice in choices], "--choice")
    return choices


def _find_sources(args: argparse.Namespace) -> tuple[list[str], str]:
    """Returns the sources, and a sentence about what else their folders hold."""
    from foveal.cli.batch.inputs import find_sources
    from foveal.cli.batch.skipped import Skipped

    skipped = Skipped()
    sources = find_sources(args.inputs, skipped, takes_videos=True)
    note = skipped.describe([*sources, args.output, args.csv, args.schema, args.prompt_file])
    if not sources:
        places = ", ".join(args.inputs)
        raise ConfigError(f"There are no images or PDFs in {places}, and no videos. {note}".strip())
    return sources, note


def _read_prompt(args: argparse.Namespace) -> str | None:
    if args.prompt_file is None:
        return args.prompt if args.prompt is not None else option(args, "prompt", "") or None
    if args.prompt is not None:
        raise ConfigError("--prompt and --prompt-file both give the prompt; leave one out.")
    return _read_prompt_file(args.prompt_file)


def _read_prompt_file(path: str) -> str:
    where = f"--prompt-file {path}"
    try:
        text = Path(path).read_text("utf-8-sig").strip()
    except OSError as error:
        raise ConfigError(f"{where} cannot be read ({error.strerror}).") from None
    except UnicodeError:
        raise ConfigError(f"{where} is not UTF-8 text; save it in that encoding.") from None
    if not text:
        raise ConfigError(f"{where} is empty; write the prompt in it.")
    return text


def _check_outputs(args: argparse.Namespace) -> bool:
    """Says whether the answers go anywhere but to standard output, as text."""
    if args.output == "":
        raise ConfigError("--output is empty; give a file, or -.")
    if args.retry_cut and args.output in (None, "-"):
        raise ConfigError("--retry-cut needs the earlier run's results; add --output FILE.")
    if (args.output or "").lower().endswith(".csv") and args.csv is None:
        print("note: --output writes JSON lines. For a spreadsheet, use --csv.", file=sys.stderr)
    has_outputs = args.output is not None or args.csv is not None or args.sidecar
    if has_outputs and args.together:
        raise ConfigError("--together prints one answer; leave out --output, --csv and --sidecar.")
    return bool(has_outputs)


def _read_schema(path: str) -> dict[str, Any]:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"--schema {path} cannot be read ({error.strerror}).") from None
    return validation.json_object(validation.parse_json(data, "--schema"), "--schema")


def _read_sidecars(args: argparse.Namespace, sources: list[str]) -> "Sidecars | None":
    from foveal.cli.batch.inputs import STDIN
    from foveal.cli.describe.sidecars import Sidecars
    from foveal.protocol.chat import is_link

    if args.overwrite and not args.sidecar:
        raise ConfigError("--overwrite goes with --sidecar; to start --output anew, delete it.")
    if args.sidecar and any(source == STDIN or is_link(source) for source in sources):
        raise ConfigError("--sidecar needs local files, not a link or -; use --output.")
    return Sidecars(sources, args.overwrite) if args.sidecar else None


def _read_table(
    args: argparse.Namespace, sources: list[str], schema: dict[str, Any] | None
) -> "Table | None":
    from foveal.cli.batch.inputs import identity
    from foveal.cli.describe.table import Table

    if args.csv is None:
        return None
    if args.csv == "-" or identity(args.csv) in map(identity, [args.output or "-", *sources]):
        raise ConfigError("--csv needs a file of its own; give another name.")
    return Table(args.csv, sources, schema)
