"""Every family's shards, with their results summed, give the whole model's answers."""

from dataclasses import replace
from functools import partial

import pytest
from greenlet import getcurrent, greenlet

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine import startup
from foveal.engine.runner.model_runner import ModelRunner
from foveal.models.sharding import Shard
from tests.engines import Run, assert_all_same


class Rank(ModelRunner):
    """One of several in this process. It waits at each all-reduce by leaving its greenlet."""

    def all_reduce(self, partial_sum):
        return getcurrent().parent.switch(partial_sum)


@pytest.fixture
def sharded_engine(monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)

    def make(case, size, **options):
        options |= {"tensor_parallel_size": size, "enforce_eager": True}
        with monkeypatch.context() as patch:
            patch.setattr(startup, "_make_runner", lambda settings, files, _: Rank(settings, files))
            patch.setattr(startup, "_warm_up", lambda *_: None)  # the other ranks come later
            engine, settings = (
                case.engine(**options),
                Settings(device="cpu", kv_cache_tokens=2048, **options),
            )
        ranks = [engine.runner]
        for rank in range(1, size):
            ranks.append(runner := Rank(settings, Checkpoint.find(str(case.folder)), rank))
            runner.estimate()
            runner.load()
            runner.allocate(runner.profile(engine.scheduler.config))
        engine.runner.forward = partial(forward_together, ranks)
        engine.runner.load_lora = lambda placed: [Rank.load_lora(rank, placed) for rank in ranks]
        return engine

    return make


def forward_together(ranks, packed):
    tasks = [greenlet(partial(ModelRunner.forward, rank)) for rank in ranks]
    results = [task.switch(packed) for task in tasks]
    while not tasks[0].dead:
        results = [task.switch(sum(results)) for task in tasks]
    return results[0]


def test_two_shards_make_the_whole(case, sharded_engine):
    assert_all_same(Run(sharded_engine(case, 2), case.prompts[:2], max_tokens=4), case.plain[:2])


@pytest.mark.parametrize(("name", "size"), [("idefics3", 4), ("idefics3", 6), ("qwen3_5", 5)])
def test_more_ranks_than_key_heads(cases, sharded_engine, name, size):
    case = cases(name)
    assert_all_same(Run(sharded_engine(case, size), case.prompts[:2], max_tokens=4), case.plain[:2])


def test_a_rank_loads_its_shard_and_no_more(cases):
    case = cases("llama")
    first, second = (case.loader(rank, tensor_parallel_size=2) for rank in (0, 1))
    whole = case.loader()
    counts = [loader.weights.meta_store.model.num_parameters() for loader in (whole, first, second)]
    # Both have the embeddings.
    total = counts[0] + whole.config.vocab_size * whole.config.hidden_size
    assert total < counts[1] + counts[2] < 1.02 * total
    assert second.open_store().model.num_parameters() == counts[2]


def test_too_many_ranks_are_refused_with_the_sizes_that_work(cases):
    config = cases("idefics3").loader().config
    with pytest.raises(ConfigError, match="6 attention heads; use a size from 1 to 6"):
        Shard(config, 0, 7)
    with pytest.raises(ConfigError, match="from 1 to 2"):
        Shard(replace(config, intermediate_size=32), 0, 3)
