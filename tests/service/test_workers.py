import asyncio
import threading

import pytest

from foveal.service.workers import WorkerPool


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    yield (workers := WorkerPool(400))
    workers.close()


@pytest.mark.parametrize(
    ("sizes", "num_running"),
    [([150] * 4, 2), ([5000, 150], 1), ([170, 200, 110], 1), ([5000, 5000, 70], 2)],
    ids=["the budget", "one beyond it", "in order", "a middling one passes"],
)
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_large_jobs_wait_for_room_and_small_ones_pass(pool, sizes, num_running, is_cancelled):
    started, release = [], threading.Event()

    def hold():
        started.append(1)
        release.wait()

    async def main():
        tasks = [asyncio.create_task(pool.run(hold, size)) for size in sizes]
        while len(started) < num_running:
            await asyncio.sleep(0.01)
        if is_cancelled:  # its thread still holds the memory
            tasks[0].cancel()
        try:
            for _ in range(5):
                assert await pool.run(lambda: len(started), 25) == num_running
        finally:
            release.set()
        await asyncio.wait(tasks)

    asyncio.run(main())
    assert len(started) == len(sizes)


def test_work_that_runs_off_an_iterator_fails_and_does_not_hang():
    async def run():
        await asyncio.wait_for(WorkerPool(1).run(lambda: next(iter(()))), 30)

    with pytest.raises(RuntimeError, match="iterator"):
        asyncio.run(run())
