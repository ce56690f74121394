"""Every family's layers, cut into ranks' shares and summed, are the whole."""

from dataclasses import replace

import pytest

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine.startup import Loader
from foveal.models.sharding import Shard, ShardedWeights
from foveal.models.weights import StoredWeights, outline
from foveal.processors.registry import open_family
from tests.engines import Run, assert_all_same


def weights_of(case, rank, size):
    family = open_family(Checkpoint.find(str(case.folder)))
    share, whole = Shard(family.model_config, rank, size), StoredWeights(family)
    family.model_config = share.shape
    return family, ShardedWeights(whole, share, outline(family, whole.dtype))


def sum_into_first(first, *others):
    """In one process. The others' MLPs need the same input, so `gate_and_up` notes it."""
    mixers, up, down, seen = [r.mix for r in (first, *others)], first.gate_and_up, first.down, []

    def mlp(layer, x):
        return layer.down(layer.kernels.act_and_mul(layer.gate_and_up(x), layer.shape.activation))

    first.mix = lambda x, view: sum(mix(x, view) for mix in mixers)
    first.gate_and_up = lambda x: seen.append(x) or up(x)
    first.down = lambda gated: down(gated) + sum(mlp(layer, seen[-1]) for layer in others)


def summed_engine(case, size):
    settings = Settings(device="cpu", kv_cache_tokens=2048, enforce_eager=True)
    loaders = [Loader(settings, *weights_of(case, rank, size)) for rank in range(size)]
    capacity = loaders[0].budget.capacity
    loaded = [loader.load(capacity) for loader in loaders]
    for layers in zip(*(decoder.layers for decoder, _ in loaded), strict=True):
        sum_into_first(*layers)
    return loaders[0].assemble(*loaded[0], capacity)[0]


def test_two_shares_make_the_whole(case):
    assert_all_same(Run(summed_engine(case, 2), case.prompts[:2], max_tokens=4), case.plain[:2])


@pytest.mark.parametrize(("name", "size"), [("idefics3", 4), ("idefics3", 6), ("qwen3_5", 5)])
def test_more_ranks_than_key_heads(cases, name, size):
    case = cases(name)
    assert_all_same(Run(summed_engine(case, size), case.prompts[:2], max_tokens=4), case.plain[:2])


def test_a_rank_loads_its_share_and_no_more(cases):
    case = cases("llama")
    whole, first, second = (weights_of(case, *pair)[1] for pair in [(0, 1), (0, 2), (1, 2)])
    assert whole.count < first.count + second.count < 1.02 * whole.count
    assert second.load().num_parameters() == second.count


def test_too_many_ranks_are_refused_with_the_sizes_that_work(cases):
    shape = cases("idefics3").processor.family.model_config
    with pytest.raises(ConfigError, match="6 attention heads; use a size from 1 to 6"):
        Shard(shape, 0, 7)
    with pytest.raises(ConfigError, match="from 1 to 2"):
        Shard(replace(shape, intermediate_size=32), 0, 3)
