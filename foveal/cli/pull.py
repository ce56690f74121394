"""Download a model into the cache without loading it, as when building an image."""

import argparse

from foveal.cli.flags import add_flags, add_model, read_settings
from foveal.config.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    names = ("model", "revision", "runner", "hf_overrides", "model_impl", "speculative_config")
    add_flags(parser, Settings, names)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.config.checkpoint import Checkpoint
    from foveal.service.input_processor import open_checked_family

    settings = read_settings(args, Settings)
    checkpoint = Checkpoint.of(settings)
    open_checked_family(settings, checkpoint)
    checkpoint.fetch_weights()
    checkpoint.check_weights()
    print(checkpoint.adapter.folder if checkpoint.adapter else checkpoint.folder)
    return 0
