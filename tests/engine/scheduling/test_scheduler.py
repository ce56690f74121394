"""The scheduler without a model: a list stands in for the KV cache, and a hash for the logits."""

import random
import zlib
from dataclasses import replace

import numpy as np
import pytest

from foveal import EngineError, Sampling
from foveal.config.cache import BLOCK_SIZE, CacheConfig
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.messages import EngineCoreRequest, Token
from foveal.engine.scheduling.outputs import Launch, RunnerOutput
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
    return zlib.crc32(repr(inputs).encode()) % 30


def answer_alone(request):
    inputs = inputs_of(request.prompt, request.prompt.token_ids)
    for _ in range(request.sampling.max_tokens):
        inputs.append(next_token(inputs))
        if inputs[-1] in request.stop_token_ids:
            break
    return inputs[len(request.prompt.token_ids) :]


@pytest.mark.parametrize("kind", ["causal", "bidirectional", "recurrent", "windowed"])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_ends_with_right_answers_and_no_block_leaked(seed, kind, is_async):
    rng = random.Random(seed)
    num_seqs, num_pixels = rng.randint(1, 8), rng.randint(0, 3)
    num_states = 2 * num_seqs + rng.choice([0, 16]) if kind == "recurrent" else 0
    limits = SchedulerConfig(num_seqs, num_seqs + rng.randint(6, 56), num_pixels, 1, 7)
    sizes = CacheConfig(176, rng.randint(11, 30), num_states)
    if kind == "windowed":
        sizes = replace(sizes, window=20, num_window_blocks=rng.randint(5, 14))
    window_cache = [None] * sizes.num_window_blocks * BLOCK_SIZE
    encoded, cache, states = LruCache(0), [None] * sizes.num_blocks * BLOCK_SIZE, {-1: []}
    scheduler = Scheduler(limits, sizes, encoded)
    residency = scheduler.residency
    family = rng.choice([1, 3, 20])  # sequences to a request
    prompts = [random_prompt(rng, kind in ("bidirectional", "windowed")) for _ in range(40)]
    requests = [
        EngineCoreRequest(
            i, prompt, Sampling(max_tokens=rng.randint(1, 40)), {29}, parent_id=i // family
        )
        for i, prompt in enumerate(prompts)
    ]
    arriving, answers, dropped, ended, in_flight = requests[::-1], {}, set(), set(), []

    def record(outputs):
        for output in outputs:
            assert output.request_id not in ended
            if output.token:
                answers.setdefault(output.request_id, []).append(output.token.id)
            if output.is_last:
                ended.add(output.request_id)

    def finish():
        if in_flight:
            record(scheduler.update_from_output(*in_flight.pop()))

    for _ in range(20_000):
        while arriving and rng.random() < 0.3:
            scheduler.add_request(arriving.pop())
        if (live := list(scheduler.residency.sequences.values())) and rng.random() < 0.02:
            dropped.add(victim := rng.choice(live).request.id)
            scheduler.abort_request(victim)
        step, launch, result = scheduler.schedule(), Launch(), RunnerOutput(seconds=rng.random())
        assert sum(r.stop - r.start for r in step.requests) <= limits.max_num_batched_tokens
        assert len(step.tiles) <= max(1, num_pixels)
        assert len(residency.running) <= limits.max_num_seqs
        assert step.requests or in_flight or not scheduler.has_work, "it stalled"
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
            if len(inputs) < chunk.stop:
                inputs.append(in_flight[0][1].tokens[chunk.request_id].id)
            for i in range(chunk.start, chunk.stop):
                cache[slots[i]] = inputs[i]
            if sizes.window:
                own = [
                    b * BLOCK_SIZE + i for b in sequence.window_blocks for i in range(BLOCK_SIZE)
                ]
                for i in range(max(0, chunk.start + 1 - sizes.window), chunk.stop):
                    if i >= chunk.start:
                        window_cache[own[i]] = inputs[: i + 1]
                    assert window_cache[own[i]] == inputs[: i + 1]
            if chunk.state_indices:  # a state stands for all the inputs that led to it
                source, target = chunk.state_indices
                assert (states[source], source != target) == (inputs[: chunk.start], True)
                states[target] = inputs[: chunk.stop]
            if chunk.stop == chunk.start:
                launch.deferred.add(chunk.request_id)
            elif chunk.samples:
                token = Token(next_token([cache[s] for s in slots[: chunk.stop]]))
                result.tokens[chunk.request_id] = token
            if rng.random() < 0.003:  # at once, or only when the device has finished
                dropped.add(chunk.request_id)
                rng.choice([launch, result]).errors[chunk.request_id] = EngineError("It failed.")
        encoded.max_bytes = 0 if rng.random() < 0.3 else 10**6
        finish()
        in_flight += [(step, result)] if step.requests else []
        record(scheduler.advance(step, launch))
        if not is_async:
            finish()
        held = {block for sequence in residency.running for block in sequence.blocks}
        assert len(held) + residency.pool.num_free == sizes.num_blocks
        if not (arriving or scheduler.has_work):
            break

    answers = {i: answer for i, answer in answers.items() if i not in dropped}
    assert answers == {r.id: answer_alone(r) for r in requests if r.id not in dropped}
    assert residency.pool.num_free == sizes.num_blocks
    assert (residency.windows.pool.num_free if sizes.window else 0) == sizes.num_window_blocks
    assert (residency.states.pool.num_free if residency.states else 0) == num_states


def test_a_long_prompt_holds_only_a_window_of_blocks_and_its_end_can_be_resumed():
    sizes = CacheConfig(4096, 256, window=64, num_window_blocks=10)
    scheduler = Scheduler(SchedulerConfig(1, 32, 0), sizes, LruCache(0))
    for length, num_cached in [(3000, 0), (3050, 2992), (1000, 0)]:
        scheduler.add_request(EngineCoreRequest(0, Prompt((1,) * length), Sampling(max_tokens=1)))
        while scheduler.has_work:
            scheduler.advance(step := scheduler.schedule(), Launch())
            tokens = {0: Token(1)} if step.requests[0].samples else {}
            (output,) = scheduler.update_from_output(step, RunnerOutput(tokens))
            assert not step.stats.preemptions
        assert output.num_cached_tokens == num_cached


def test_small_tiles_are_encoded_in_turn_and_then_computed_together():
    """The encoder cache has no room, so a tile that waits must not be evicted."""
    tiles = tuple(Tile.of({"pixels": [i] * 3}, 100) for i in range(9))
    prompt = Prompt((IMAGE_TOKEN,) * 900 + (1,), (PreparedImage("", tiles),), (np.arange(900),))
    scheduler = Scheduler(
        SchedulerConfig(1, 2048, 0), CacheConfig(1024, 64, 0), cache := LruCache(0)
    )
    scheduler.add_request(EngineCoreRequest(0, prompt, Sampling()))
    chunks, progress = [], []
    for _ in tiles:
        step = scheduler.schedule()
        (key,), (request,) = step.tiles, step.requests
        cache.put(key, np.zeros(1))
        chunks.append(request.stop - request.start)
        scheduler.advance(step, Launch(deferred=set() if chunks[-1] else {0}))
        progress += [o.num_tiles_done for o in scheduler.update_from_output(step, RunnerOutput())]
    assert chunks == [0, 0, 0, 0, 0, 600, 0, 0, 301]
    assert progress == list(range(1, 10))
