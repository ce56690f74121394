"""The pipes to the engine's process lose no request in silence."""

import asyncio
import pickle
import threading

import numpy as np
import pytest

from foveal import EngineError, Sampling, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine.client import EngineCoreClient
from foveal.engine.messages import EngineCoreRequest
from foveal.protocol.prompt import PreparedImage, Prompt, Tile


def test_a_prompt_may_be_used_while_it_is_pickled(monkeypatch):
    """The event loop goes on with a prompt that the pipe's thread is sending."""
    image = PreparedImage("", (Tile.of({"pixels": [1, 2, 3]}, 2),))
    prompt = Prompt((0, 0, 1), (image,), (np.arange(2),))
    reduce = Tile.__reduce__

    def reduce_after_a_switch_of_threads(tile):
        assert prompt.num_encoder_tiles == 1
        return reduce(tile)

    monkeypatch.setattr(Tile, "__reduce__", reduce_after_a_switch_of_threads)
    assert pickle.loads(pickle.dumps(prompt)).block_hashes == prompt.block_hashes


class Unreadable:
    def __reduce__(self):
        return divmod, (1, 0)


@pytest.mark.parametrize(
    "seed", [threading.Lock(), pytest.param(Unreadable(), marks=pytest.mark.slow)]
)
def test_a_message_that_cannot_cross_ends_the_engine_and_says_so(tiny_model, seed):
    async def find_loss():
        client = EngineCoreClient(Settings(model=tiny_model, device="cpu"))
        await client.load(Checkpoint.find(str(tiny_model)))
        loss = asyncio.get_running_loop().create_future()
        supervision = asyncio.create_task(client.run(loss.set_result))
        client.submit([EngineCoreRequest(0, Prompt((1,)), Sampling(), seed=seed)], print)
        try:
            return await loss
        finally:
            supervision.cancel()
            await client.close()

    error = asyncio.run(find_loss())
    assert isinstance(error, EngineError)
    assert "stopped unexpectedly" in str(error)
