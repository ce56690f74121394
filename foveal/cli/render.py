"""Show the exact prompt and each image's tokens and size, without loading weights."""

import argparse
import json
import sys
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING

from foveal.cli.asking import PROMPT_SETTINGS, add_question, check_input, read_detail
from foveal.cli.flags import add_flags, option, read_settings
from foveal.cli.terminal import for_stdout
from foveal.config.settings import DESCRIPTION_PROMPT, Settings
from foveal.errors import ConfigError, RequestError, brief

if TYPE_CHECKING:
    from foveal.protocol.chat import Chat
    from foveal.protocol.outputs import Tokenized


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [IMAGE | REQUEST.json] [-p PROMPT] [options]"
    parser.add_argument(
        "input",
        nargs="?",
        metavar="IMAGE | REQUEST.json",
        help="An image's path or link, or a chat request's JSON; - for standard input.",
    )
    add_question(parser)
    parser.add_argument("--json", action="store_true", help="Print what POST /tokenize returns.")
    add_flags(parser, Settings, (*PROMPT_SETTINGS, "limit_mm_per_prompt", "max_text_chars"))
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.cli.loop import run_to_end

    settings = read_settings(args, Settings)
    tokenized = run_to_end(_tokenize(settings, _read_chat(args)))
    if args.json:
        print(json.dumps(tokenized.as_json()))
        return 0
    print(for_stdout(tokenized.text), end="\n\n")
    images = zip(tokenized.image_tokens, tokenized.image_sizes, strict=True)
    for number, (count, size) in enumerate(images, 1):
        pixels = f", {size[1]} x {size[0]} pixels" if size else ""
        print(f"Image {number}: {count:,} tokens{pixels}")
    print(f"Prompt: {len(tokenized.token_ids):,} tokens")
    return 0


def _read_chat(args: argparse.Namespace) -> "Chat":
    from foveal.llm.arguments import question_about
    from foveal.mm import formats
    from foveal.protocol.chat import Chat, Message
    from foveal.protocol.openai.messages import read_chat

    if args.input is None:
        if args.prompt is None or args.detail:
            raise ConfigError("There is nothing to render; give an image, a request or -p alone.")
        return Chat((Message("user", (args.prompt,)),))
    check_input(args.input)
    image = sys.stdin.buffer.read() if args.input == "-" else args.input
    chat = question_about(image, option(args, "prompt", DESCRIPTION_PROMPT), read_detail(args))
    source = chat.images[0].source
    try:
        data = source.read_bytes() if isinstance(source, Path) and source.is_file() else source
        if not isinstance(data, bytes) or formats.is_recognised(data):
            return chat
        request = json.loads(data)
    except (OSError, ValueError, RecursionError) as error:
        raise RequestError(
            f"cannot be read as JSON ({brief(error)}). Give a request, or {formats.SUPPORTED}.",
            param=args.input,
        ) from None
    if args.prompt or args.detail:
        raise ConfigError("-p and --detail apply only to an image; set them in the request.")
    return read_chat(request if isinstance(request, dict) else {"messages": request}).trusted()


async def _tokenize(settings: Settings, chat: "Chat") -> "Tokenized":
    from foveal.service.input_processor import InputProcessor, load_processor
    from foveal.service.trace import Trace

    async with aclosing(InputProcessor(settings, load_processor(settings))) as inputs:
        trace = Trace()
        prepared = await inputs.prepare(chat, charge=lambda _: None, trace=trace)
        return await inputs.tokenize(prepared, trace)
