"""The real app in this process, over a backend that needs no model."""

import asyncio
from contextlib import contextmanager

import httpx

from foveal.api.app import create_app
from foveal.config.settings import ServerSettings, Settings
from foveal.protocol.outputs import Piece
from foveal.service.catalog.single import SingleModel
from foveal.service.model_facts import ModelFacts
from foveal.service.scope import Scope


class EchoBackend:
    """Answers each chat with its own texts. It lists the requests that it has admitted."""

    max_model_len = 100
    facts = ModelFacts()
    is_on_gpu = False

    def __init__(self):
        self.settings = Settings(model="echo")
        self.admitted = []

    def refusal(self):
        return None

    async def status(self):
        return None

    @contextmanager
    def admit(self, trace):
        self.admitted.append(trace)
        yield _EchoRequest(trace)


class _EchoRequest:
    def __init__(self, trace):
        self.trace = trace
        self.scope = Scope()

    def charge(self, num_bytes):
        pass

    async def generate(self, chat, sampling):
        texts = [part for message in chat.messages for part in message.parts]
        return [Piece(index=0, text="+".join(texts), finish_reason="stop")]


class App:
    def __init__(self, store=None, **settings):
        self.backend = EchoBackend()
        options = ServerSettings(**settings)
        self.asgi = create_app(SingleModel(self.backend, options.served_model_name), options, store)

    def request(self, method, path, at="127.0.0.1:8000", **options):
        """Sends a request that arrives at the address `at`."""

        async def send():
            transport = httpx.ASGITransport(self.asgi)
            async with httpx.AsyncClient(transport=transport, base_url=f"http://{at}") as client:
                return await client.request(method, path, **options)

        return asyncio.run(send())

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def chat(self, path="/v1/chat/completions", **options):
        body = {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 5}
        return self.request("POST", path, json=body, **options)
