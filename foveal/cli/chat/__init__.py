"""Talk with a model. Put a picture's path or link in a message to attach it."""

import argparse

from foveal.cli import asking
from foveal.cli.flags import add_model, read_option, read_settings
from foveal.config.kinds import COUNT
from foveal.config.settings import Settings

_DEFAULT_MAX_TOKENS = 2048


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    asking.add_detail(parser)
    parser.add_argument(
        "--max-tokens", metavar="N", help=f"Longest answer. Default: {_DEFAULT_MAX_TOKENS}."
    )
    asking.add_system_and_sampling(parser)
    asking.add_model_or_server(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.cli.chat.conversation import converse
    from foveal.cli.loop import run_to_end

    settings = read_settings(args, Settings)
    fields = asking.read_sampling(args) | {
        "messages": [{"role": "system", "content": args.system}] if args.system else [],
        "max_tokens": read_option(args, "max_tokens", COUNT, _DEFAULT_MAX_TOKENS),
        "max_image_tokens": settings.max_image_tokens,
    }
    return run_to_end(
        converse(settings, asking.read_server(args), fields, asking.read_detail(args))
    )
