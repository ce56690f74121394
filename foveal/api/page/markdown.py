"""POST /markdown: renders an answer for the page, as HTML that runs and loads nothing."""

import asyncio
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from html import escape, unescape

from fastapi import Request, Response
from markdown_it import MarkdownIt
from markdown_it.token import Token
from starlette.requests import ClientDisconnect
from typing_extensions import TypedDict

from foveal.api.body import read_body
from foveal.api.errors import json_response
from foveal.api.exchange import AppState
from foveal.api.wire_format import Endpoint
from foveal.errors import RequestError
from foveal.protocol.request_model import RequestModel

MAX_BODY_BYTES = 32_768  # the page's answers have at most 1,024 tokens
MAX_TABLE_CELLS = 20_000

# A model's line breaks are kept, since it may be reading out a receipt or a poem.
_PARSER = MarkdownIt("js-default", {"html": False, "breaks": True})
# A picture can tell a model to put the chat into an address, so addresses stay text.
_PARSER.disable(["link", "image", "autolink", "reference"])
# An entity stays as it was written, like the rest of HTML.
_PARSER.disable("entity")
# So does a backslash, which is more often LaTeX's or a path's than Markdown's.
_PARSER.disable("escape")
# Beyond ASCII each character counts alone, since Chinese has no spaces around its emphasis.
_WORD = re.compile(r"[A-Za-z0-9_]+|[^\x00-\x7f\s]")
# One thread of its own, so that rendering never holds up the threads that prepare prompts.
_RENDERER = ThreadPoolExecutor(max_workers=1, thread_name_prefix="markdown")


class MarkdownRequest(RequestModel):
    text: str


class MarkdownReply(TypedDict):
    html: str


PATH = "/markdown"
ENDPOINT = Endpoint("Render an answer for the page", MarkdownReply, request=MarkdownRequest)


async def respond(app: AppState, request: Request) -> Response:
    try:
        body = await _read_small_body(app, request)
    except ClientDisconnect:
        return Response(status_code=400)
    parsed = await app.parser.parse(body, MarkdownRequest.read)
    html = await asyncio.get_running_loop().run_in_executor(_RENDERER, render, parsed.text)
    return json_response(MarkdownReply(html=html))


async def _read_small_body(app: AppState, request: Request) -> bytearray:
    num_bytes = 0

    def charge(num_new_bytes: int) -> None:
        nonlocal num_bytes
        num_bytes += num_new_bytes
        if num_bytes > MAX_BODY_BYTES:
            raise RequestError(
                f"The request's body is over {MAX_BODY_BYTES:,} bytes. Send less text.",
                code="request_too_large",
            )

    return await read_body(request, app.settings, charge)


def render(text: str) -> str:
    _check_table_size(text)
    lines = re.split(r"\r\n?|\n", text)  # as the parser counts them
    parts = []
    for block in _split_blocks(_PARSER.parse(text)):
        assert block[0].map is not None
        start, end = block[0].map
        source = "\n".join(lines[start:end])
        html = _render_block(block)
        # Markdown drops the cells beyond a table's header, and the signs in 2*3*4 or __init__.
        if _WORD.findall(_visible_text(html)) != _WORD.findall(source):
            html = f'<p class="plain">{escape(source)}</p>\n'
        parts.append(html)
    return "".join(parts)


def _split_blocks(tokens: list[Token]) -> Iterator[list[Token]]:
    """Yields the tokens of each outermost paragraph, list, table or other block."""
    block = []
    depth = 0
    for token in tokens:
        block.append(token)
        depth += token.nesting
        if depth == 0:
            yield block
            block = []


def _render_block(block: list[Token]) -> str:
    tokens = []
    for token in block:
        # A column's alignment comes as an inline style, which the page's policy forbids.
        style = token.attrs.pop("style", None)
        if style:
            token.attrs["class"] = str(style).removeprefix("text-align:")
        # A browser would count on from the list's first number.
        if token.type == "list_item_open" and token.info:
            token.attrs["value"] = int(token.info)
            if len(token.info) > 3:
                token.attrs["class"] = "wide"  # or the screen's edge would cut the number off
        # The words after a code block's opening fence would not be shown.
        if token.type == "fence" and token.info.strip():
            label = f"<small>{escape(token.info.strip())}</small>\n"
            tokens.append(Token("html_block", tag="", nesting=0, content=label))
        tokens.append(token)
    html: str = _PARSER.renderer.render(tokens, _PARSER.options, {})
    return html


def _visible_text(html: str) -> str:
    numbered = re.sub(r'<li value="(\d+)"[^>]*>', r"\1. ", html)
    return unescape(re.sub(r"<[^>]*>", "", numbered))


def _check_table_size(text: str) -> None:
    """Short rows are padded to their header's width, so a small text can make a huge table."""
    lines = text.splitlines()
    max_columns = max((line.count("|") for line in lines), default=0)
    if max_columns * len(lines) > MAX_TABLE_CELLS:
        raise RequestError(
            f"may make over {MAX_TABLE_CELLS:,} table cells. Send less text.",
            param="text",
            code="invalid_value",
        )
