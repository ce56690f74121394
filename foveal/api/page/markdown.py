"""POST /markdown: renders an answer for the page, as HTML that runs and loads nothing."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from fastapi import Request, Response
from markdown_it import MarkdownIt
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
    tokens = _PARSER.parse(text)
    for token in tokens:
        # A column's alignment comes as an inline style, which the page's policy forbids.
        style = token.attrs.pop("style", None)
        if style:
            token.attrs["class"] = str(style).removeprefix("text-align:")
    html: str = _PARSER.renderer.render(tokens, _PARSER.options, {})
    return html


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
