from foveal.engine.scheduling.block_pool import BlockPool


def run(pool, name, count):
    blocks = pool.allocate(count)
    hashes = [f"{name}{i}".encode() for i in range(count)]
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.cache_block(block, block_hash)
    pool.free(blocks)
    return hashes


def test_old_prefixes_give_way_tail_first_before_more_memory_is_touched():
    pool = BlockPool(100, num_preferred=10)
    old, recent, new = (run(pool, name, 4) for name in "abc")
    assert [len(pool.find_cached(hashes)) for hashes in (old, recent, new)] == [2, 4, 4]
    assert max(pool.allocate(10)) == 9


def test_running_answers_may_use_every_block():
    pool = BlockPool(100, num_preferred=10)
    run(pool, "a", 8)
    assert pool.allocate(100) == list(range(100))
    assert pool.allocate(1) is None
