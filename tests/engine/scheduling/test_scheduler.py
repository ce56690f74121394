"""The scheduler without a model: a list stands in for the KV cache, and a hash for the logits."""

import random
import zlib
from dataclasses import replace

import numpy as np
import pytest

from foveal import EngineError, Sampling
from foveal.config.cache import BLOCK_SIZE, CacheConfig, CacheKind, PoolSize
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
    return zlib.crc32(repr(inputs).encode()) % 30


def answer_alone(request):
    inputs = inputs_of(request.prompt, request.prompt.token_ids)
    for _ in range(request.sampling.max_tokens):
        inputs.append(next_token(inputs))
        if inputs[-1] in request.stop_token_ids:
            break
    return inputs[len(request.prompt.token_ids) :]


def caches(max_model_len, num_blocks, window=None):
    pools = {CacheKind(kind): PoolSize(count) for kind, count in num_blocks.items()}
    return CacheConfig(max_model_len, pools, window)


class FakeModel:
    """Runs steps on dicts. A window's slot or a state holds all the inputs that led to it."""

    def __init__(self, window):
        self.window = window
        self.encoder_cache = LruCache(0)
        self.slots, self.window_slots, self.states = {}, {}, {-1: []}

    def encode(self, work, is_paused):
        if is_paused and len(work.tiles) == 1:  # as on a CPU, whose slice of time has run out
            return
        for key in work.tiles:
            self.encoder_cache.put(key, np.zeros(1))
        for whole in work.merges.values():
            assert all(key in self.encoder_cache for key, _ in whole.parts)
            self.encoder_cache.put(whole.key, np.zeros(1))

    def compute(self, chunk, inputs):
        """Returns the token after each of the last inputs, if the caches hold what they should."""
        assert all(t.mm_positions[-1] < chunk.stop for t in chunk.tiles if t.is_bidirectional)
        assert all(tile.key in self.encoder_cache for tile in chunk.tiles)
        tables = chunk.sequence.block_tables
        stop = chunk.stop + len(chunk.draft)

        def slot(kind, index):
            return tables[kind][index // BLOCK_SIZE], index % BLOCK_SIZE

        for i in range(chunk.start, stop):
            self.slots[slot(CacheKind.FULL, i)] = inputs[i]
        if self.window:
            for i in range(max(0, chunk.start + 1 - self.window), stop):
                if i >= chunk.start:
                    self.window_slots[slot(CacheKind.WINDOW, i)] = inputs[: i + 1]
                assert self.window_slots[slot(CacheKind.WINDOW, i)] == inputs[: i + 1]
        if CacheKind.RECURRENT in tables:
            source, *targets = tables[CacheKind.RECURRENT][: 2 + len(chunk.draft)]
            assert self.states[source] == inputs[: chunk.start]
            for target, end in zip(targets, range(chunk.stop, stop + 1), strict=True):
                assert target not in (source, -1)
                self.states[target] = inputs[:end]
        seen = [self.slots[slot(CacheKind.FULL, i)] for i in range(stop)]
        return [next_token(seen[:length]) for length in range(chunk.stop, stop + 1)]


def accepted(token_ids, draft):
    wrong = (i for i, guess in enumerate(draft) if guess != token_ids[i])
    return tuple(map(Token, token_ids[: next(wrong, len(draft)) + 1]))


def random_request(rng, number, parent_id, is_bidirectional):
    sampling = Sampling(max_tokens=rng.randint(1, 40))
    prompt = random_prompt(rng, is_bidirectional)
    request = EngineCoreRequest(number, prompt, sampling, {29}, parent_id=parent_id)
    prediction = [token_id + (rng.random() < 0.1) for token_id in answer_alone(request)]
    return replace(request, prediction=tuple(prediction))


@pytest.mark.parametrize("kind", ["causal", "bidirectional", "recurrent", "windowed", "all"])
@pytest.mark.parametrize("overlapped_share", [0, 0.5, 1])
@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_ends_with_right_answers_and_no_block_leaked(seed, kind, overlapped_share):
    rng = random.Random(seed)
    num_seqs, num_pixels = rng.randint(1, 8), rng.randint(0, 3)
    pools, window = {"full": rng.randint(11, 30)}, None
    if kind in ("recurrent", "all"):
        pools["recurrent"] = 2 * num_seqs + rng.choice([0, 3, 16])
    if kind in ("windowed", "all"):
        pools["window"], window = rng.randint(5, 14), 20
    limits = SchedulerConfig(
        max_num_seqs=num_seqs,
        max_num_batched_tokens=num_seqs + rng.randint(6, 56),
        max_num_pixels=num_pixels,
        max_bidirectional_tokens=7,
        max_draft_tokens=5,
        max_draft_rows=8,
        row_cost=0.05,
    )
    model = FakeModel(window)
    scheduler = Scheduler(limits, caches(176, pools, window), model.encoder_cache)
    admission, groups = scheduler.admission, scheduler.kv_cache.groups
    pause_chance = rng.choice([0, 0.1, 0.7])
    family = rng.choice([1, 3, 20])  # sequences to a request
    is_bidirectional = kind in ("bidirectional", "windowed")
    requests = [random_request(rng, i, i // family, is_bidirectional) for i in range(40)]
    arriving, answers, dropped, ended, pending = requests[::-1], {}, set(), set(), []

    def finish():
        for output in scheduler.update_from_output(*pending.pop()) if pending else ():
            assert output.request_id not in ended
            answers.setdefault(output.request_id, []).extend(token.id for token in output.tokens)
            if output.is_last:
                ended.add(output.request_id)

    for _ in range(20_000):
        while arriving and rng.random() < 0.3:
            scheduler.add_request(arriving.pop())
        if admission.sequences and rng.random() < 0.02:
            victim = rng.choice(list(admission.sequences))
            dropped.add(victim)
            scheduler.abort_request(victim)
        is_async = rng.random() < overlapped_share
        if not is_async:
            finish()
        step = scheduler.schedule(may_draft=not is_async)
        assert sum(r.stop - r.start for r in step.requests) <= limits.max_num_batched_tokens
        assert len(step.encoder.tiles) <= max(1, num_pixels)
        assert len(admission.running) <= limits.max_num_seqs
        assert step.requests or pending or not scheduler.has_work, "it stalled"
        if pending and rng.random() < 0.1:  # a step may be dropped before it is executed
            finish()
            continue

        model.encode(step.encoder, is_paused=rng.random() < pause_chance)
        result, skipped = RunnerOutput(seconds=rng.random()), set()
        for chunk in step.requests:
            if not all(key in model.encoder_cache for key in chunk.awaited_tiles):
                skipped.add(chunk.request_id)
                continue
            inputs = inputs_of(chunk.sequence.prompt, chunk.sequence.token_ids)
            if len(inputs) < chunk.stop:
                inputs.append(pending[0][1].tokens[chunk.request_id][0].id)
            token_ids = model.compute(chunk, [*inputs, *chunk.draft])
            if chunk.stop == chunk.start:
                skipped.add(chunk.request_id)
            elif chunk.samples:
                result.tokens[chunk.request_id] = accepted(token_ids, chunk.draft)
            if rng.random() < 0.003:
                dropped.add(chunk.request_id)
                result.errors[chunk.request_id] = EngineError("It failed.")
                if rng.random() < 0.5:  # at once, and not when the device has finished
                    skipped.add(chunk.request_id)
        model.encoder_cache.max_bytes = 0 if rng.random() < 0.3 else 10**6
        finish()
        pending += [(step, result)] if step.requests else []
        scheduler.advance(step, skipped)
        if not is_async:
            finish()
        for group in groups:
            held = {block for own in admission.running for block in group.held_blocks(own)}
            assert len(held) + group.pool.num_free == pools[group.kind]
        if not (arriving or scheduler.has_work):
            break

    answers = {i: answer for i, answer in answers.items() if i not in dropped}
    assert answers == {r.id: answer_alone(r) for r in requests if r.id not in dropped}
    assert {group.kind: group.pool.num_free for group in groups} == pools


def test_a_long_prompt_holds_only_a_window_of_blocks_and_its_end_can_be_resumed():
    sizes = caches(4096, {"full": 256, "window": 10}, window=64)
    scheduler = Scheduler(SchedulerConfig(1, 32, 0), sizes, LruCache(0))
    for length, num_cached in [(3000, 0), (3050, 2992), (1000, 0)]:
        scheduler.add_request(EngineCoreRequest(0, Prompt((1,) * length), Sampling(max_tokens=1)))
        while scheduler.has_work:
            scheduler.advance(step := scheduler.schedule(), skipped=())
            tokens = {0: (Token(1),)} if step.requests[0].samples else {}
            (output,) = scheduler.update_from_output(step, RunnerOutput(tokens))
            assert not step.stats.preemptions
        assert output.num_cached_tokens == num_cached


def test_small_tiles_are_encoded_in_turn_and_then_computed_together():
    """The encoder cache has no room, so a tile that waits must not be evicted."""
    tiles = tuple(Tile.of({"pixels": [i] * 3}, 100) for i in range(9))
    prompt = Prompt((IMAGE_TOKEN,) * 900 + (1,), (PreparedImage("", tiles),), (np.arange(900),))
    scheduler = Scheduler(
        SchedulerConfig(1, 2048, 0), caches(1024, {"full": 64}), cache := LruCache(0)
    )
    scheduler.add_request(EngineCoreRequest(0, prompt, Sampling()))
    chunks, progress = [], []
    for _ in tiles:
        step = scheduler.schedule()
        (key,), (request,) = step.encoder.tiles, step.requests
        cache.put(key, np.zeros(1))
        chunks.append(request.stop - request.start)
        scheduler.advance(step, skipped=set() if chunks[-1] else {0})
        progress += [o.num_tiles_done for o in scheduler.update_from_output(step, RunnerOutput())]
    assert chunks == [0, 0, 0, 0, 0, 600, 0, 0, 301]
    assert progress == list(range(1, 10))
