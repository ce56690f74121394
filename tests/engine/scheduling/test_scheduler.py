"""The scheduler without a model: a list stands in for the KV cache, and a hash for the logits."""

import random
import zlib

import numpy as np
import pytest

from foveal import Sampling
from foveal.engine.messages import Capacity, EngineCoreRequest
from foveal.engine.scheduling.scheduler import Scheduler
from foveal.protocol.prompt import BLOCK_SIZE, PreparedImage, Prompt, Tile

IMAGE_TOKEN = 0


def random_tile(rng):
    def leaf():
        return Tile.of({"pixels": [rng.randrange(4)] * 3}, 7)

    return Tile.of({}, 7, [leaf() for _ in range(3)]) if rng.random() < 0.3 else leaf()


def random_prompt(rng, is_bidirectional):
    """From few enough pieces that prefixes and tiles recur."""
    ids, images, slots = [], [], []
    for _ in range(rng.randint(1, 3)):
        ids += [rng.randint(1, 2)] * rng.choice([1, 15, 16, 20])
        if rng.random() < 0.6:
            tiles = [random_tile(rng) for _ in range(rng.randint(1, 3))]
            own = []
            for _ in tiles:
                own += range(len(ids), len(ids) + 7)
                ids += [IMAGE_TOKEN] * 7 + [3]
            images.append(PreparedImage("", tuple(tiles), is_bidirectional=is_bidirectional))
            slots.append(np.array(own))
    return Prompt(tuple(ids), tuple(images), tuple(slots))


def inputs_of(prompt, token_ids):
    inputs = list(token_ids)
    for tile in prompt.tiles:
        for row, slot in enumerate(tile.mm_positions):
            inputs[slot] = (tile.key, row)
    return inputs


def next_token(inputs):
    return zlib.crc32(repr(inputs).encode()) % 3


def answer_alone(request):
    inputs = inputs_of(request.prompt, request.prompt.token_ids)
    for _ in range(request.sampling.max_tokens):
        inputs.append(next_token(inputs))
    return inputs[len(request.prompt.token_ids) :]


@pytest.mark.parametrize("kind", ["causal", "both ways", "recurrent"])
@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_ends_with_right_answers_and_no_block_leaked(seed, kind):
    rng = random.Random(seed)
    num_seqs, num_pixels = rng.randint(1, 8), rng.randint(0, 3)
    num_states = 2 * num_seqs + rng.choice([0, 16]) if kind == "recurrent" else 0
    capacity = Capacity(
        176, num_seqs, num_seqs + rng.randint(6, 56), num_pixels, rng.randint(11, 30), num_states
    )
    encoded, cache, states = set(), [None] * capacity.num_blocks * BLOCK_SIZE, {-1: []}
    scheduler = Scheduler(capacity, encoded)
    prompts = [random_prompt(rng, kind == "both ways") for _ in range(40)]
    requests = [
        EngineCoreRequest(i, prompt, Sampling(max_tokens=rng.randint(1, 40)))
        for i, prompt in enumerate(prompts)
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
        assert len(plan.tiles) <= max(1, num_pixels)
        assert len(scheduler.running) <= capacity.max_num_seqs
        assert plan.chunks or not (scheduler.running or scheduler.waiting), "it stalled"
        encoded.update(plan.tiles)
        assert all(key in encoded for whole in plan.merges.values() for key, _ in whole.parts)
        encoded.update(plan.merges)
        for chunk in plan.chunks:
            sequence = chunk.sequence
            assert all(t.mm_positions[-1] < chunk.stop for t in chunk.tiles if t.is_bidirectional)
            assert all(tile.key in encoded for tile in chunk.tiles)
            slots = [b * BLOCK_SIZE + i for b in sequence.blocks for i in range(BLOCK_SIZE)]
            inputs = inputs_of(sequence.prompt, sequence.token_ids)
            for i in range(chunk.start, chunk.stop):
                cache[slots[i]] = inputs[i]
            if chunk.states:  # a state stands for all the inputs that led to it
                source, target = chunk.states
                assert (states[source], source != target) == (inputs[: chunk.start], True)
                states[target] = inputs[: chunk.stop]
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
    assert (scheduler.states.pool.num_free if scheduler.states else 0) == num_states


def test_a_stream_gets_a_token_in_every_step_of_a_long_prompt():
    scheduler = Scheduler(Capacity(512, 4, 16, 1, 64), set())
    scheduler.add(EngineCoreRequest(0, Prompt((1,)), Sampling()))
    scheduler.add(EngineCoreRequest(1, Prompt((2,) * 300), Sampling()))
    for _ in range(10):
        chunks = scheduler.schedule().chunks
        assert [(c.sequence.request.id, c.stop - c.start) for c in chunks] == [(0, 1), (1, 15)]
        for chunk in chunks:
            scheduler.advance(chunk, 5 if chunk.samples else None)
