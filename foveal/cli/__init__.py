"""The command line. Commands import what they need when they run, so `--help` is instant."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from foveal.cli.spellings import normalise
from foveal.cli.terminal import escaped, guard_stdout
from foveal.errors import ConfigError, FovealError
from foveal.utils import log_format, memory, system


def main(argv: Sequence[str] | None = None) -> NoReturn:
    _check_system()
    from foveal.cli import (
        bench,
        chat,
        convert,
        describe,
        doctor,
        models,
        pull,
        render,
        run_batch,
        search,
        serve,
    )

    modules = {
        "describe-image": describe,
        "convert": convert,
        "search": search,
        "chat": chat,
        "serve": serve,
        "run-batch": run_batch,
        "pull": pull,
        "render": render,
        "models": models,
        "bench": bench,
        "doctor": doctor,
    }
    parser = argparse.ArgumentParser("foveal", description="A vision-language server.")
    parser.add_argument("--version", action="version", version=f"foveal {version('foveal')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(parser=command)
        module.configure(command)
    _run(parser, argv)


def describe_image() -> NoReturn:
    _check_system()
    from foveal.cli import describe

    parser = argparse.ArgumentParser("describe-image", description=describe.__doc__)
    parser.set_defaults(parser=parser)
    describe.configure(parser)
    _run(parser, None)


def _check_system() -> None:
    """Exits on an unsupported system, where importing the commands would fail."""
    try:
        system.check_supported()
    except ConfigError as error:
        sys.exit(f"error: {error}")


def _run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> NoReturn:
    guard_stdout()
    try:
        try:
            args = _parse(parser, sys.argv[1:] if argv is None else argv)
            _quieten()
            memory.return_freed_memory()
            memory.collect_garbage_rarely()
            status = args.run(args)
        finally:
            print(end="", flush=True)
    except SystemExit as request:  # from --help, or a wrong argument
        status = request.code
    except FovealError as error:
        print(f"error: {escaped(str(error))}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        status = 141
    sys.stderr.flush()
    # The children are gone by now. A normal exit would wait for a download that Ctrl-C
    # interrupted, and spend a second unloading torch.
    os._exit(status)


def _parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parses the arguments. Files may follow a flag."""
    end = words.index("--") if "--" in words else len(words)
    args, rest = parser.parse_known_args([*normalise(words[:end]), *words[end:]])
    if hasattr(args, "inputs") and not any(word.startswith("-") for word in rest):
        args.inputs += rest
    elif rest:
        args.parser.error(f"unrecognized arguments: {escaped(' '.join(rest))}")
    return args


def _quieten() -> None:
    """Silences the libraries. foveal checks for their warnings' causes, and raises instead."""
    warnings.simplefilter("ignore")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
    os.environ.setdefault("HF_HUB_VERBOSITY", "critical")
    log_format.log_to_stderr()
    logging.getLogger().setLevel(logging.ERROR)
    logging.getLogger("foveal").setLevel(logging.WARNING)
