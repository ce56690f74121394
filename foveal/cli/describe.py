"""Describe a picture, or answer a question about it. Needs no server."""

import argparse
import sys
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING

from foveal.cli.flags import add_flags, option, read_settings
from foveal.errors import RequestError
from foveal.sampling import Sampling
from foveal.settings import COUNT, DEFAULT_PROMPT, Settings, one_of

if TYPE_CHECKING:
    from foveal.chat import Chat

PROMPT_SETTINGS = (
    *("model", "chat_template", "max_image_tokens", "max_image_bytes", "max_image_pixels"),
    "media_timeout",
)
_ENGINE_SETTINGS = (
    *("device", "dtype", "kernels", "enforce_eager", "max_model_len", "max_num_batched_tokens"),
    *("kv_cache_tokens", "gpu_memory_utilization", "engine_timeout", "load_format", "quantization"),
)
_DEFAULT_MAX_TOKENS = 512  # a small model can repeat itself until the context is full


def add_question(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", help=f'What to ask. Default: "{DEFAULT_PROMPT}"')
    parser.add_argument(
        "--detail",
        metavar="low|high|auto",
        help="low shows the model one small tile, which is many times quicker. Default: auto.",
    )


def read_question(args: argparse.Namespace, image: str) -> "Chat":
    from foveal.model import question_about

    detail = one_of("low", "high", "auto").read(option(args, "detail", "auto"), "--detail")
    if image == "-" and sys.stdin.isatty():
        raise RequestError("- reads an image from standard input, but nothing is piped in.")
    source = sys.stdin.buffer.read() if image == "-" else image
    chat = question_about(source, option(args, "prompt", DEFAULT_PROMPT), detail)
    path = chat.images[0].source
    if isinstance(path, Path) and (not path.exists() or path.is_dir()):  # before the model loads
        what = "is a folder" if path.exists() else "no such file"
        raise RequestError(f"{what}. Give an image's path or link, or -.", param=str(path))
    return chat


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s IMAGE [-p PROMPT] [options]"
    parser.add_argument("image", metavar="IMAGE", help="A path, a link, or - for standard input.")
    add_question(parser)
    parser.add_argument(
        "--max-tokens", metavar="N", help=f"Longest answer. Default: {_DEFAULT_MAX_TOKENS}."
    )
    add_flags(parser, Settings, PROMPT_SETTINGS + _ENGINE_SETTINGS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.cli.loop import run_to_end

    max_tokens = COUNT.read(option(args, "max_tokens", _DEFAULT_MAX_TOKENS), "--max-tokens")
    settings, chat = read_settings(args, Settings), read_question(args, args.image)
    try:
        run_to_end(_answer(settings, chat, Sampling(max_tokens=max_tokens)))
    finally:
        _show_status("")
    return 0


def _show_status(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


async def _answer(settings: Settings, chat: "Chat", sampling: Sampling) -> None:
    from foveal.service.core import Service

    _show_status(f"Loading {settings.model}")
    async with aclosing(Service(settings)) as service:
        await service.start()
        with service.admit() as job:
            job.on_progress = lambda done, total: _show_status(
                f"Looking at tile {done + 1} of {total}" if done < total else ""
            )
            await job.start(chat, sampling)
            has_begun = False
            try:
                while piece := await job.next_piece():
                    if not has_begun:
                        _show_status("Thinking" if piece.reasoning and not piece.text else "")
                    text = piece.text if has_begun else piece.text.lstrip()
                    has_begun = has_begun or bool(text)
                    print(text, end="", flush=True)
            finally:
                if has_begun:
                    print(flush=True)
    if job.trace.finish_reasons == ["length"]:
        count = job.trace.completion_tokens
        limit = "--max-tokens" if count == sampling.max_tokens else "--max-model-len"
        print(f"[cut off after {count} tokens by {limit}]", file=sys.stderr)
