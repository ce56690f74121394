"""Server-sent events, for any wire format."""

import asyncio
from collections.abc import AsyncGenerator, Iterator

from foveal.api.json_writer import json_chunks, to_json
from foveal.api.wire_format import Body, RequestContext
from foveal.protocol.outputs import Piece, join_text

KEEP_ALIVE = ": keep-alive\n\n"


def event(data: Body, name: str | None = None) -> str:
    heading = f"event: {name}\n" if name else ""
    return f"{heading}data: {to_json(data)}\n\n"


def event_chunks(data: Body, name: str) -> Iterator[str]:
    """Yields an event that may be large, in chunks."""
    return json_chunks(data, f"event: {name}\ndata: ", "\n\n")


async def pieces_or_pauses(context: RequestContext) -> AsyncGenerator[Piece | None, None]:
    """Yields the reply's pieces, and None whenever a keep-alive comment is due.

    Pieces that are waiting together are joined, as an event costs more than its token does.
    """
    while True:
        try:
            async with asyncio.timeout(context.keep_alive_interval):
                pieces = await context.handle.next_pieces()
        except TimeoutError:
            yield None
            continue
        if not pieces:
            return
        for piece in join_text(pieces):
            yield piece
