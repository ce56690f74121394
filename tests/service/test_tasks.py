"""A request is prepared, and then run as a task."""

import asyncio
import gc
import pickle
import weakref
from contextlib import aclosing

import pytest

from foveal import Sampling, Settings
from foveal.engine.client import start_process
from foveal.engine.messages import EngineCoreRequest
from foveal.protocol.openai.messages import read_chat
from foveal.protocol.prompt import Tile
from foveal.service.core import Service
from foveal.service.tasks.generate import Generate
from foveal.service.tasks.task import new_request_id
from foveal.service.tasks.tokenize import Tokenize
from foveal.service.trace import Trace
from tests.helpers import ask, image, picture

GREEDY = Sampling(max_tokens=3, temperature=0, ignore_eos=True, return_token_ids=True)


class FirstToken:
    """A task that the service does not know."""

    async def run(self, prepared, context):
        (prompt,) = await context.enter_engine([prepared])
        outputs = context.submit([EngineCoreRequest(new_request_id(), prompt, GREEDY)])
        while not (output := await outputs.get()).tokens:
            pass
        return output.tokens[0].id


def test_one_prepared_request_serves_any_task_and_is_then_freed(tiny_model):
    chat = read_chat({"messages": ask(image(picture()), "Why?")})

    async def check(service):
        with service.admit(Trace()) as job:
            prepared = await job.prepare(chat)
            tokenized = await job.run(prepared, Tokenize())
            first_token = await job.run(prepared, FirstToken())

        pieces = []
        with service.admit(Trace()) as job:
            generation = await job.run(prepared, Generate(GREEDY))
            file = weakref.ref(prepared.items[0].file)
            del prepared
            gc.collect()
            assert file() is None
            await generation.stream(pieces.append)
        assert list(pieces[0].prompt_token_ids) == tokenized.token_ids
        assert pieces[1].token_ids == (first_token,)

    async def main():
        async with aclosing(Service(Settings(model=tiny_model, kernels="reference"))) as service:
            await service.start()
            await check(service)

    asyncio.run(main())


def test_a_tile_keeps_the_cost_that_its_processor_states():
    data = pickle.dumps(Tile.of({"samples": [0] * 30}, num_embeddings=2, num_pixels=7))
    assert pickle.loads(data).num_pixels == 7
    assert Tile.of({"pixels": [0] * 30}, num_embeddings=2).num_pixels == 10


@pytest.mark.slow
def test_a_start_that_fails_at_its_end_leaves_no_engine(tiny_model, monkeypatch):
    def fail(_):
        raise OSError("Too many open files")

    monkeypatch.setattr("foveal.mm.decoder_pool.DecoderPool.warm", fail)
    engine = start_process()
    service = Service(Settings(model=tiny_model, kernels="reference"), engine_process=engine)
    with pytest.raises(OSError, match="open files"):
        asyncio.run(service.start())
    assert not engine.alive
