"""Every command that loads a model takes the flags that its errors advise."""

import argparse
import ast
import re

import pytest

from foveal.cli import asking, chat, convert, describe, run_batch
from foveal.cli.flags import read_settings
from foveal.config.settings import Settings
from foveal.errors import ConfigError
from tests.helpers import ROOT

PACKAGE = ROOT / "foveal"
# What only `foveal serve` runs.
SERVER_CODE = (
    "service/loras",
    "service/catalog/",
    "api",
    "cli",
    "cluster",
    "config/environment.py",
    "config/settings.py",
)
# These are advised to a server's operator, by name or as the alternative to leaving a flag out.
LORA_FLAGS = {"--enable-lora", "--lora-modules", "--max-lora-rank"}  # only a server has adapters
SERVER_FLAGS = {
    "--allow-private-media",
    "--allowed-media-domains",
    "--allowed-local-media-path",
    "--data-parallel-size",
}


def parser_of(command):
    parser = argparse.ArgumentParser()
    command.configure(parser)
    return parser


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z]+(?:-[a-z]+)*(?![\w-])", text))


@pytest.fixture(scope="module")
def advised():
    """The flags in the strings of the code that loads and runs a model."""
    flags = set()
    for path in PACKAGE.rglob("*.py"):
        if not str(path.relative_to(PACKAGE)).startswith(SERVER_CODE):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    flags |= flags_in(node.value)
    return flags - SERVER_FLAGS - LORA_FLAGS


@pytest.mark.parametrize("command", [describe, convert, chat, run_batch])
def test_a_command_takes_every_flag_that_an_error_names(advised, command):
    assert {"--max-num-seqs", "--model-impl"} <= advised
    assert advised - flags_in(parser_of(command).format_help()) == set()


def test_run_batch_takes_the_limits_of_the_routes_too():
    assert {"--max-body-bytes", "--max-json-depth"} <= flags_in(parser_of(run_batch).format_help())


def test_such_a_flag_reaches_the_settings_and_is_refused_with_a_server():
    flags = ["a.png", "--encoder-cache-bytes", "1MiB", "--server", "http://127.0.0.1"]
    args = parser_of(convert).parse_args(flags)
    assert read_settings(args, Settings).encoder_cache_bytes == 2**20
    with pytest.raises(ConfigError, match="--encoder-cache-bytes cannot be used with --server"):
        asking.read_server(args)
