"""The scheduler without a model: a list stands in for the KV cache, and a hash for the logits."""

import random
import zlib

import numpy as np
import pytest

from foveal import EngineError, Sampling
from foveal.config.cache import BLOCK_SIZE, CacheConfig
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.messages import EngineCoreRequest, Token
from foveal.engine.scheduling.outputs import RunnerOutput
from foveal.engine.scheduling.scheduler import Scheduler
from foveal.protocol.prompt import PreparedImage, Prompt, Tile
from foveal.utils.lru import LruCache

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


@pytest.mark.parametrize("kind", ["causal", "bidirectional", "recurrent"])
@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_ends_with_right_answers_and_no_block_leaked(seed, kind):
    rng = random.Random(seed)
    num_seqs, num_pixels = rng.randint(1, 8), rng.randint(0, 3)
    num_states = 2 * num_seqs + rng.choice([0, 16]) if kind == "recurrent" else 0
    limits = SchedulerConfig(num_seqs, num_seqs + rng.randint(6, 56), num_pixels, 1, 7)
    sizes = CacheConfig(176, rng.randint(11, 30), num_states)
    encoded, cache, states = LruCache(0), [None] * sizes.num_blocks * BLOCK_SIZE, {-1: []}
    scheduler = Scheduler(limits, sizes, encoded)
    residency = scheduler.residency
    family = rng.choice([1, 3, 20])  # sequences to a request
    prompts = [random_prompt(rng, kind == "bidirectional") for _ in range(40)]
    requests = [
        EngineCoreRequest(i, prompt, Sampling(max_tokens=rng.randint(1, 40)), parent_id=i // family)
        for i, prompt in enumerate(prompts)
    ]
    arriving, answers, dropped = requests[::-1], {}, set()

    for _ in range(20_000):
        while arriving and rng.random() < 0.3:
            scheduler.add_request(arriving.pop())
        if (live := list(scheduler.residency.sequences.values())) and rng.random() < 0.02:
            dropped.add(victim := rng.choice(live).request.id)
            scheduler.abort_request(victim)
        step, result = scheduler.schedule(), RunnerOutput(seconds=rng.random())
        assert sum(r.stop - r.start for r in step.requests) <= limits.max_num_batched_tokens
        assert len(step.tiles) <= max(1, num_pixels)
        assert len(residency.running) <= limits.max_num_seqs
        assert step.requests or not scheduler.has_work, "it stalled"
        for key in step.tiles:
            encoded.put(key, np.zeros(1))
        for whole in step.merges.values():
            assert all(key in encoded for key, _ in whole.parts)
            encoded.put(whole.key, np.zeros(1))
        for chunk in step.requests:
            sequence = chunk.sequence
            assert all(t.mm_positions[-1] < chunk.stop for t in chunk.tiles if t.is_bidirectional)
            assert all(tile.key in encoded for tile in chunk.tiles)
            slots = [b * BLOCK_SIZE + i for b in sequence.blocks for i in range(BLOCK_SIZE)]
            inputs = inputs_of(sequence.prompt, sequence.token_ids)
            for i in range(chunk.start, chunk.stop):
                cache[slots[i]] = inputs[i]
            if chunk.state_indices:  # a state stands for all the inputs that led to it
                source, target = chunk.state_indices
                assert (states[source], source != target) == (inputs[: chunk.start], True)
                states[target] = inputs[: chunk.stop]
            if rng.random() < 0.003:
                dropped.add(chunk.request_id)
                result.errors[chunk.request_id] = EngineError("It failed.")
            elif chunk.stop > chunk.start:
                token = Token(next_token([cache[s] for s in slots[: chunk.stop]]))
                result.computed[chunk.request_id] = token if chunk.samples else None
        encoded.max_bytes = 0 if rng.random() < 0.3 else 10**6
        outputs = scheduler.update_from_output(step, result).outputs
        for chunk, output in zip(step.requests, outputs, strict=True):
            if output.finish_reason:
                assert output.request_id not in answers
                answers[output.request_id] = chunk.sequence.output_ids
        held = {block for sequence in residency.running for block in sequence.blocks}
        assert len(held) + residency.pool.num_free == sizes.num_blocks
        if not (arriving or scheduler.has_work):
            break

    assert answers == {r.id: answer_alone(r) for r in requests if r.id not in dropped}
    assert residency.pool.num_free == sizes.num_blocks
    assert (residency.states.pool.num_free if residency.states else 0) == num_states
