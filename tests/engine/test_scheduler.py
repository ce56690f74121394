"""The scheduler without a model: a list stands in for the KV cache, and a hash for the logits."""

import random
import zlib

import numpy as np
import pytest

from foveal import Sampling
from foveal.engine.messages import Capacity, Request
from foveal.engine.scheduler import Scheduler
from foveal.prompt import BLOCK_SIZE, PreparedImage, Prompt, Tile

IMAGE_TOKEN = 0


def random_prompt(rng):
    """From few enough pieces that prefixes and tiles recur."""
    ids, images, slots = [], [], []
    for _ in range(rng.randint(1, 3)):
        ids += [rng.randint(1, 2)] * rng.choice([1, 15, 16, 20])
        if rng.random() < 0.6:
            tiles = [Tile.of({"x": [rng.randrange(3)]}, 7) for _ in range(rng.randint(1, 3))]
            own = []
            for _ in tiles:
                own += range(len(ids), len(ids) + 7)
                ids += [IMAGE_TOKEN] * 7 + [3]
            images.append(PreparedImage("", tuple(tiles)))
            slots.append(np.array(own))
    return Prompt(tuple(ids), tuple(images), tuple(slots))


def inputs_of(prompt, token_ids):
    inputs = list(token_ids)
    for tile in prompt.tiles:
        for row, slot in enumerate(tile.slots):
            inputs[slot] = (tile.key, row)
    return inputs


def next_token(inputs):
    return zlib.crc32(repr(inputs).encode()) % 3


def answer_alone(request):
    inputs = inputs_of(request.prompt, request.prompt.token_ids)
    for _ in range(request.sampling.max_tokens):
        inputs.append(next_token(inputs))
    return inputs[len(request.prompt.token_ids) :]


@pytest.mark.parametrize("seed", range(40))
def test_any_traffic_ends_with_right_answers_and_no_block_leaked(seed):
    rng = random.Random(seed)
    capacity = Capacity(
        176, rng.randint(1, 8), rng.randint(8, 64), rng.randint(1, 3), rng.randint(11, 30)
    )
    encoded, cache = set(), [None] * capacity.num_blocks * BLOCK_SIZE
    scheduler = Scheduler(capacity, encoded)
    requests = [
        Request(i, random_prompt(rng), Sampling(max_tokens=rng.randint(1, 40))) for i in range(40)
    ]
    arriving, answers, dropped = requests[::-1], {}, set()

    for _ in range(20_000):
        while arriving and rng.random() < 0.3:
            scheduler.add(arriving.pop())
        if (live := [*scheduler.running, *scheduler.waiting]) and rng.random() < 0.02:
            dropped.add(victim := rng.choice(live).request.id)
            scheduler.abort(victim)
        plan = scheduler.schedule()
        assert sum(c.stop - c.start for c in plan.chunks) <= capacity.max_num_batched_tokens
        assert len(plan.tiles) <= capacity.max_num_tiles
        assert len(scheduler.running) <= capacity.max_num_seqs
        assert plan.chunks or not (scheduler.running or scheduler.waiting), "it stalled"
        encoded.update(plan.tiles)
        for chunk in plan.chunks:
            sequence = chunk.sequence
            assert all(tile.key in encoded for tile in chunk.tiles)
            slots = [b * BLOCK_SIZE + i for b in sequence.blocks for i in range(BLOCK_SIZE)]
            inputs = inputs_of(sequence.prompt, sequence.token_ids)
            for i in range(chunk.start, chunk.stop):
                cache[slots[i]] = inputs[i]
            if rng.random() < 0.003:
                dropped.add(sequence.request.id)
                scheduler.fail(sequence)
                continue
            token = next_token([cache[s] for s in slots[: chunk.stop]]) if chunk.samples else None
            if scheduler.advance(chunk, token):
                assert sequence.request.id not in answers
                answers[sequence.request.id] = sequence.output_ids
        if rng.random() < 0.3:
            encoded.intersection_update(scheduler.tiles_in_use())
        held = {block for sequence in scheduler.running for block in sequence.blocks}
        assert len(held) + scheduler.pool.num_free == capacity.num_blocks
        if not (arriving or scheduler.running or scheduler.waiting):
            break

    assert answers == {r.id: answer_alone(r) for r in requests if r.id not in dropped}
    assert scheduler.pool.num_free == capacity.num_blocks


def test_a_stream_gets_a_token_in_every_step_of_a_long_prompt():
    scheduler = Scheduler(Capacity(512, 4, 16, 1, 64), set())
    scheduler.add(Request(0, Prompt((1,)), Sampling()))
    scheduler.add(Request(1, Prompt((2,) * 300), Sampling()))
    for _ in range(10):
        chunks = scheduler.schedule().chunks
        assert [(c.sequence.request.id, c.stop - c.start) for c in chunks] == [(0, 1), (1, 15)]
        for chunk in chunks:
            scheduler.advance(chunk, 5 if chunk.samples else None)
