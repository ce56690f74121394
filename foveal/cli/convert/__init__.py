"""Turn PDFs, scans and photos of pages into Markdown. The same command resumes after a kill."""

import argparse
from pathlib import Path

from foveal.cli import asking
from foveal.cli.flags import read_option, read_settings
from foveal.config.kinds import COUNT, one_of
from foveal.config.settings import DEFAULT_MODEL, Settings, flag
from foveal.errors import ConfigError

MODEL = "ibm-granite/granite-docling-258M"
_DEFAULT_MAX_TOKENS = 4096
_DEFAULT_CONCURRENCY = 4
_FORMS = one_of("markdown", "html", "json", "chunks", md="markdown")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE... [-o OUTPUT] [options]"
    add = parser.add_argument
    add("inputs", nargs="+", metavar="FILE", help="A PDF, an image, a folder, a link, or -.")
    add(
        "-o",
        "--output",
        help="A .md, .html, .json or .jsonl file for all the pages, or a folder for a file from "
        "each input. Default: standard output.",
    )
    add("--to", metavar=_FORMS.metavar, help="Default: as the output's name says, or markdown.")
    add("--pages", metavar="1-3,7", help="The pages of each PDF or TIFF. Default: all.")
    add("-p", "--prompt", help="What to ask about each page. Default: as suits the model.")
    add("--max-tokens", metavar="N", help=f"For a page. Default: {_DEFAULT_MAX_TOKENS}.")
    add("--concurrency", metavar="N", help=f"Pages at once. Default: {_DEFAULT_CONCURRENCY}.")
    add("--report", metavar="FILE", help="A line for each page, as JSON, or CSV if named .csv.")
    add("--figures", metavar="DIR", help="Save each figure there, and link it from the output.")
    add(
        "--describe-figures",
        nargs="?",
        const=True,
        metavar="MODEL",
        help=f"Write a description under each figure. Default: {DEFAULT_MODEL}, or with --server "
        "its first model that suits.",
    )
    add(
        "--ignore-text-layer",
        action="store_true",
        help="Neither check a page against a PDF's own text, nor add what is missing from that.",
    )
    asking.add_model_or_server(parser, default_model=MODEL)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.cli.batch.inputs import Pages
    from foveal.cli.convert.command import Command
    from foveal.cli.convert.plan import make_plan
    from foveal.cli.loop import run_to_end

    if len(args.inputs) == 1:
        asking.check_input(args.inputs[0])
    for name in ("output", "report", "figures", "describe_figures"):
        if getattr(args, name) == "":
            raise ConfigError(f"{flag(name)} is empty; give it a name.")
    figure_model = None if args.describe_figures is True else args.describe_figures
    if figure_model and Path(figure_model).is_file():
        raise ConfigError(f"--describe-figures took {figure_model} for a model; put files first.")
    command = Command(
        settings=read_settings(args, Settings, fallbacks={"model": MODEL}),
        server=asking.read_server(
            args, capabilities=["completion", "vision"], preferred_model=MODEL
        ),
        pages=Pages() if args.pages is None else Pages.read(args.pages),
        prompt=args.prompt,
        max_tokens=read_option(args, "max_tokens", COUNT, _DEFAULT_MAX_TOKENS),
        concurrency=read_option(args, "concurrency", COUNT, _DEFAULT_CONCURRENCY),
        uses_text_layer=not args.ignore_text_layer,
        describes_figures=args.describe_figures is not None,
        figure_model=figure_model,
        plan=make_plan(
            arguments=args.inputs,
            output=args.output,
            form=_FORMS.read(args.to, "--to") if args.to else None,
            figures=Path(args.figures).expanduser() if args.figures else None,
            report=Path(args.report).expanduser() if args.report else None,
        ),
    )
    return run_to_end(command.run())
