"""The flags of the commands that ask a model: where it runs, what it is told, how it samples."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.cli.flags import add_flags, option
from foveal.config.kinds import INTEGER, Kind, one_of
from foveal.config.settings import Settings, flag
from foveal.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from foveal.cli.client import Target
    from foveal.protocol.chat import Detail

_PROCESSOR_SETTINGS = (
    *("chat_template", "revision", "mm_processor_kwargs", "default_chat_template_kwargs"),
    "media_io_kwargs",
)
PROMPT_SETTINGS = (
    *("model", "max_image_tokens", "max_image_bytes", "max_image_pixels", "media_timeout"),
    *_PROCESSOR_SETTINGS,
)
_ENGINE_SETTINGS = (
    *("device", "dtype", "kernels", "enforce_eager", "max_model_len", "max_num_batched_tokens"),
    *("kv_cache_tokens", "gpu_memory_utilization", "engine_timeout", "load_format", "quantization"),
    *("kv_cache_dtype", "num_speculative_tokens", "limit_mm_per_prompt"),
    *("generation_config", "override_generation_config"),
)
_NUMBER = Kind("X", "a number", float)
_SAMPLING = {
    **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], _NUMBER),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], _NUMBER),
    **dict.fromkeys(["top_k", "seed"], INTEGER),
}


def add_model_or_server(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--server", metavar="URL", help="Ask a running server, and load no model.")
    parser.add_argument("--api-key", metavar="KEY", help="That server's key.")
    add_flags(parser, Settings, PROMPT_SETTINGS + _ENGINE_SETTINGS)


def read_server(args: argparse.Namespace) -> "Target | None":
    from foveal.cli.client import Target

    if not (url := option(args, "server", "")):
        if args.api_key or args.server is not None:
            raise ConfigError("--api-key goes with --server, which takes a URL.")
        return None
    for name in (*_PROCESSOR_SETTINGS, *_ENGINE_SETTINGS):
        if getattr(args, name) is not None:
            raise ConfigError(f"{flag(name)} cannot be used with --server; set it on the server.")
    return Target(url, args.model, option(args, "api_key", ""))


def add_detail(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--detail",
        metavar="low|high|auto",
        help="low shows the model one small tile, which is many times quicker. Default: auto.",
    )


def read_detail(args: argparse.Namespace) -> "Detail":
    detail: Detail = one_of("low", "high", "auto").read(option(args, "detail", "auto"), "--detail")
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

    given = {name: text for name in _SAMPLING if (text := getattr(args, name)) is not None}
    fields = {name: _SAMPLING[name].read(text, flag(name)) for name, text in given.items()}
    fields |= {"stop": args.stop} if args.stop else {}
    try:
        Sampling(**fields)
    except RequestError as error:
        name = str(error.param)
        raise ConfigError(flag(name) + str(error).removeprefix(name)) from None
    return fields


def read_text(path: str, name: str) -> str:
    """Returns the text of the file that the flag `name` gives."""
    try:
        return Path(path).read_text("utf-8-sig").strip()
    except OSError as error:
        raise ConfigError(f"{name} {path} cannot be read ({error.strerror}).") from None
    except UnicodeError:
        raise ConfigError(f"{name} {path} is not UTF-8 text; save it in that encoding.") from None
