"""The flags of the commands that ask a model: where it runs, what it is told, how it samples."""

import argparse
import os
import sys
from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from foveal.cli.flags import VARIABLES_NOTE, add_flag, describe_setting, option, read_option
from foveal.config.kinds import INTEGER, Kind, one_of
from foveal.config.settings import DEFAULT_MODEL, DESCRIPTION_PROMPT, LORA_SETTINGS, Settings, flag
from foveal.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from foveal.cli.client.http import Target
    from foveal.protocol.chat import Detail

# The settings that a command applies itself, even when it asks a server.
_CLIENT_SETTINGS = (
    "model",
    "max_image_tokens",
    "max_image_bytes",
    "max_image_pixels",
    "media_timeout",
)
# Those that shape a prompt.
PROMPT_SETTINGS = (
    *_CLIENT_SETTINGS,
    "revision",
    "hf_overrides",
    "model_impl",
    "chat_template",
    "default_chat_template_kwargs",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "limit_videos_per_prompt",
)
# A command takes every other setting. It trusts the user's own files and links, and its --seed is
# a request's. It takes an adapter as its model.
_UNUSED_SETTINGS = (
    "allow_private_media",
    "allowed_media_domains",
    "allowed_local_media_path",
    "seed",
    *LORA_SETTINGS,
)
_MODEL_SETTINGS = [setting for setting in fields(Settings) if setting.name not in _UNUSED_SETTINGS]
_SERVER_SIDE = [setting.name for setting in _MODEL_SETTINGS if setting.name not in _CLIENT_SETTINGS]
# --help explains these, and only lists the rest.
_COMMON_SETTINGS = ("model", "device", "dtype", "quantization", "max_model_len", "max_image_tokens")

_NUMBER = Kind("X", "a number", float)
_SAMPLING = {
    "temperature": _NUMBER,
    "top_p": _NUMBER,
    "min_p": _NUMBER,
    "repetition_penalty": _NUMBER,
    "presence_penalty": _NUMBER,
    "frequency_penalty": _NUMBER,
    "top_k": INTEGER,
    "seed": INTEGER,
}


def add_server(
    parser: argparse.ArgumentParser, use: str = "Ask a running server, and load no model."
) -> None:
    parser.add_argument("--server", metavar="URL", help=f"{use} Default: FOVEAL_SERVER.")
    parser.add_argument("--api-key", metavar="KEY", help="That server's key.")


def add_model_or_server(
    parser: argparse.ArgumentParser, default_model: str = DEFAULT_MODEL
) -> None:
    add_server(parser)
    common = parser.add_argument_group("model")
    client_flags = ", ".join(map(flag, _CLIENT_SETTINGS))
    note = f"foveal serve --help explains these. With --server, only {client_flags} apply."
    others = parser.add_argument_group("further settings", note)
    for setting in _MODEL_SETTINGS:
        if setting.name in _COMMON_SETTINGS:
            description = describe_setting(setting).replace(DEFAULT_MODEL, default_model)
            add_flag(common, setting, description)
        else:
            add_flag(others, setting, description=None)
    parser.epilog = VARIABLES_NOTE


def read_server(
    args: argparse.Namespace,
    server_side: Iterable[str] = _SERVER_SIDE,
    capabilities: Iterable[str] = ("completion",),
    preferred_model: str | None = None,
) -> "Target | None":
    """Returns the server to ask, if any. The `server_side` settings cannot be given with it.

    Without `--model`, its `preferred_model` is asked, or else its first with the `capabilities`.
    """
    from foveal.cli.client.http import Target

    url = option(args, "server", "")
    if not url:
        if args.api_key or args.server is not None:
            raise ConfigError("--api-key goes with --server, which takes a URL.")
        return None
    for name in server_side:
        if getattr(args, name) is not None:
            raise ConfigError(f"{flag(name)} cannot be used with --server; set it on the server.")
    return Target(
        url=url,
        model=args.model,
        api_key=option(args, "api_key", ""),
        preferred_model=preferred_model,
        capabilities=frozenset(capabilities),
    )


def check_input(source: str) -> None:
    """Raises if a source is missing, so that this is found before the model loads."""
    from foveal.cli.batch.inputs import STDIN
    from foveal.protocol.chat import is_link

    if source == STDIN and sys.stdin.isatty():
        raise RequestError("- reads an image from standard input, but nothing is piped in.")
    if source != STDIN and not is_link(source) and not os.path.exists(os.path.expanduser(source)):
        raise RequestError("no such file. Give an image's path or link, or -.", param=source[:200])


def add_question(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", help=f'What to ask. Default: "{DESCRIPTION_PROMPT}"')
    add_detail(parser)


def add_detail(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--detail",
        metavar="low|high|auto",
        help="low shows the model one small tile, which is many times quicker. Default: auto.",
    )


def read_detail(args: argparse.Namespace) -> "Detail":
    detail: Detail = read_option(args, "detail", one_of("low", "high", "auto"), "auto")
    return detail


def add_system_and_sampling(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="A system prompt.")
    group = parser.add_argument_group("sampling", "As in a request. Default: the checkpoint's.")
    for name, kind in _SAMPLING.items():
        group.add_argument(flag(name), metavar=kind.metavar)
    group.add_argument("--stop", action="append", metavar="TEXT", help="May be given again.")


def read_sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the request's fields for the flags that were given."""
    from foveal.protocol.sampling import Sampling

    sampling = {}
    for name, kind in _SAMPLING.items():
        text = getattr(args, name)
        if text is not None:
            sampling[name] = kind.read(text, flag(name))
    if args.stop:
        sampling["stop"] = args.stop
    try:
        Sampling(**sampling)
    except RequestError as error:
        name = str(error.param)
        raise ConfigError(flag(name) + str(error).removeprefix(name)) from None
    return sampling
