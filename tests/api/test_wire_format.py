"""A second wire format needs its own routes and error body, and no change to anything else."""

import asyncio

import httpx
from httpx_sse import EventSource

from foveal import Sampling, Settings
from foveal.api import registry, sse
from foveal.api.app import create_app
from foveal.api.wire_format import Endpoint, Route, WireFormat
from foveal.config.settings import ServerSettings
from foveal.protocol.chat import Chat, Message
from foveal.protocol.request_model import RequestModel
from foveal.service.catalog.single import SingleModel
from foveal.service.core import Service
from tests.helpers import ask


class Shout(RequestModel):
    say: str

    def to_chat(self):
        return Chat((Message("user", (self.say,)),))


def read(body):
    return Shout.read(body).to_chat()


async def shout(context, chat):
    await context.handle.start(chat, Sampling(max_tokens=12, ignore_eos=True))
    return (
        sse.event({"text": piece.text}, "shout")
        async for piece in sse.pieces_or_pauses(context)
        if piece
    )


def test_a_new_format_streams_and_fails_in_its_own_shape(tiny_model, server):
    async def post_all():
        service = Service(Settings(model=tiny_model))
        await service.start()
        transport = httpx.ASGITransport(
            create_app(SingleModel(service), ServerSettings(api_key="k"))
        )
        try:
            async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
                calls = [("k", {"say": "Hello."}), ("k", {}), ("wrong", {})]
                return [
                    await client.post("/shout", json=body, headers={"Authorization": f"Bearer {k}"})
                    for k, body in calls
                ]
        finally:
            await service.aclose()

    endpoint = Endpoint("Shout", request=Shout, reply=dict[str, str], can_stream=True)
    loud = WireFormat(
        routes={"/shout": Route(endpoint, read, shout)},
        error_body=lambda _, status: {"oops": status},
        error_type=dict[str, int],
        last_event="never",
        error_event=sse.event,
    )
    registry.WIRE_FORMATS.append(loud)
    try:
        streamed, *refused = asyncio.run(post_all())
    finally:
        registry.WIRE_FORMATS.remove(loud)
    texts = [event.json()["text"] for event in EventSource(streamed).iter_sse()]
    assert "".join(texts) == server.say(ask("Hello."))
    assert [response.json() for response in refused] == [{"oops": 400}, {"oops": 401}]
