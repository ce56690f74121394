"""Which models come and go, with a loader that starts no engine."""

import asyncio
import random
from collections import Counter
from contextlib import aclosing, contextmanager, suppress
from types import SimpleNamespace

import pytest

from foveal import ConfigError, EngineError, OverloadedError, RequestError, Settings
from foveal.config.named_model import NamedModel
from foveal.config.settings import ServerSettings
from foveal.config.sharing import Footprint, NoRoomError
from foveal.errors import UnavailableError
from foveal.protocol.pooling import EmbedRequest
from foveal.service.catalog import manager
from foveal.service.model_facts import ModelFacts
from foveal.service.trace import Trace

CAPACITY = 10
FACTS = ModelFacts(capabilities=("completion",))


class PretendService:
    """Answers with its name, once the request's own event is set."""

    max_model_len = 100
    facts = FACTS
    is_on_gpu = False

    def __init__(self, name, footprint):
        self.name = name
        self.footprint = footprint
        self.counts = Counter()
        self.supervision = asyncio.get_running_loop().create_future()
        self.num_open = 0

    @contextmanager
    def admit(self, trace, charge, scope):
        self.num_open += 1
        try:
            yield SimpleNamespace(generate=self._generate, fail=lambda _: None)
        finally:
            self.num_open -= 1

    async def _generate(self, may_end, sampling):
        await may_end.wait()
        return self.name

    async def aclose(self):
        pass


class PretendLoader:
    def __init__(self, sizes):
        self.sizes = sizes
        self.events = []
        self.sharings = {}
        self.broken = set()
        self.may_load = asyncio.Event()
        self.may_load.set()

    def warm(self):
        pass

    async def inspect(self, entry):
        if entry.name == "missing":
            raise ConfigError("It is nowhere.")
        entry.facts = FACTS

    async def check_files(self, entry):
        if entry.name in self.broken:
            raise ConfigError("Its file is cut.")

    async def load(self, entry, sharing):
        await asyncio.sleep(0)
        await self.may_load.wait()
        size = self.sizes[entry.name]
        footprint = Footprint(frozenset({"cpu"}), size, size, CAPACITY)
        if sum(other.num_bytes for other in (footprint, *sharing.loaded)) > CAPACITY:
            raise NoRoomError(footprint)
        self.sharings[entry.name] = sharing
        self.events.append(f"+{entry.name}")
        entry.attach(PretendService(entry.name, footprint))
        return ""

    async def unload(self, entry, reason):
        assert not entry.detach().num_open
        self.events.append(f"-{entry.name}")
        await asyncio.sleep(0)

    async def aclose(self):
        pass


class Bench:
    def __init__(self, catalog, loader):
        self.catalog = catalog
        self.loader = loader
        self._tasks = []  # which asyncio holds only weakly

    async def ask(self, name, may_end=None, keep_alive=None):
        if may_end is None:
            may_end = asyncio.Event()
            may_end.set()
        with self.catalog.admit(Trace()) as lease:
            if keep_alive is not None:
                lease.keep_loaded(keep_alive)
            return await lease.select(name).generate(may_end, None)

    async def begin(self, name):
        """Returns a request that has got as far as it can, and the event that ends its answer."""
        may_end = asyncio.Event()
        task = asyncio.create_task(self.ask(name, may_end))
        self._tasks.append(task)
        await settle()
        return task, may_end

    @property
    def events(self):
        return " ".join(self.loader.events)

    def state(self, name):
        return self.catalog.describe(name).state


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(manager, "tune_process", lambda: None)
    monkeypatch.setattr(manager.gc, "collect", lambda: None)

    def run(check, sizes=None, settings=None, **options):
        sizes = sizes or dict.fromkeys("abc", 1)

        async def main():
            loader = PretendLoader(sizes)
            monkeypatch.setattr(manager, "Loader", lambda _: loader)
            models = [NamedModel((name,), settings or Settings()) for name in sizes]
            async with aclosing(manager.ModelManager(models, ServerSettings(**options))) as catalog:
                await catalog.start()
                await asyncio.wait_for(check(Bench(catalog, loader)), 20)

        asyncio.run(main())

    return run


def test_the_least_recently_used_model_leaves(run):
    async def check(bench):
        assert [bench.state(name) for name in "abc"] == ["loaded", "unloaded", "unloaded"]
        assert [await bench.ask(name) for name in "bacab"] == list("bacab")
        assert bench.events == "+a +b -b +c -c +b"

    run(check, max_loaded_models=2)


def test_as_many_leave_as_memory_needs(run):
    async def check(bench):
        for name in ("b", "c", "large", "c", "a"):
            await bench.ask(name)
        assert bench.events == "+a +b +c -a -b +large -large +a"

    run(check, {"a": 3, "b": 3, "c": 3, "large": 7})


def test_no_model_leaves_whose_room_is_not_needed(run):
    async def check(bench):
        for name in ("small", "a", "large"):
            await bench.ask(name)
        assert bench.events == "+a +small -a +large"

    run(check, {"a": 7, "small": 1, "large": 7})


def test_a_model_that_can_never_load_is_given_no_share(run):
    async def check(bench):
        assert len(bench.loader.sharings["a"].others_weight_bytes) == 1

    run(check, dict.fromkeys(["a", "b", "missing"], 1))


def test_the_model_with_the_youngest_answers_is_drained_and_then_another(run, monkeypatch):
    async def check(bench):
        _, long_ends = await bench.begin("a")
        await bench.begin("b")
        waiting, _ = await bench.begin("c")
        assert await bench.ask("a") == "a"
        await asyncio.sleep(0.3)
        await bench.begin("a")
        long_ends.set()
        await settle()
        assert bench.events == "+a +b -a +c"
        waiting.cancel()

    monkeypatch.setattr(manager, "_PATIENCE_SECONDS", 0.2)
    run(check, max_loaded_models=2)


def test_a_model_that_is_answering_stays_and_an_idle_one_leaves(run):
    async def check(bench):
        task, may_end = await bench.begin("a")
        await bench.ask("b")
        await bench.ask("c")
        assert bench.events == "+a +b -b +c"
        may_end.set()
        assert await task == "a"

    run(check, max_loaded_models=2)


def test_a_busy_model_cannot_starve_a_waiting_one(run):
    async def check(bench):
        requests = [await bench.begin(name) for name in "aba"]
        assert (bench.events, bench.state("b")) == ("+a", "loading")
        for (task, may_end), events in zip(requests, ["", " -a +b", " -a +b -b +a"], strict=True):
            assert bench.events == "+a" + events
            may_end.set()
            await task
            await settle()

    run(check, max_loaded_models=1)


def test_a_model_stays_when_the_request_that_would_replace_it_leaves(run):
    async def check(bench):
        await bench.begin("a")
        gone, _ = await bench.begin("b")
        held = asyncio.create_task(bench.ask("a"))
        await settle()
        assert not held.done()
        gone.cancel()
        assert (await held, bench.events) == ("a", "+a")

    run(check, max_loaded_models=1)


def test_a_loaded_model_answers_while_another_loads(run):
    async def check(bench):
        bench.loader.may_load.clear()
        await bench.begin("b")
        assert (await bench.ask("a"), bench.state("b")) == ("a", "loading")

    run(check)


def test_a_model_that_cannot_load_costs_only_its_own_requests(run, monkeypatch):
    async def check(bench):
        bench.loader.broken.add("b")
        for name, words in [("b", "file is cut"), ("missing", "nowhere. Then restart")]:
            with pytest.raises(EngineError, match=words) as caught:
                await bench.ask(name)
            assert (caught.value.code, bench.state(name)) == ("load_failed", "failed")
        assert (await bench.ask("a"), bench.events) == ("a", "+a")

        bench.loader.broken.clear()
        with pytest.raises(EngineError):
            await bench.ask("b")
        await asyncio.sleep(0.25)
        assert await bench.ask("b") == "b"

    monkeypatch.setattr("foveal.service.catalog.entry._FIRST_RETRY_SECONDS", 0.2)
    run(check, dict.fromkeys(["a", "b", "missing"], 1), max_loaded_models=1)


def test_a_task_that_the_model_lacks_loads_nothing(run):
    async def check(bench):
        with bench.catalog.admit(Trace()) as lease, pytest.raises(RequestError, match="embed"):
            await lease.select("b").pool(EmbedRequest(inputs=()))
        assert bench.events == "+a"

    run(check, max_loaded_models=1)


def test_an_idle_model_leaves_when_its_last_request_said(run):
    async def check(bench):
        _, may_end = await bench.begin("a")
        await bench.ask("b", keep_alive=100)
        await bench.ask("c")
        await asyncio.sleep(0.2)
        assert bench.events == "+a +b +c -c"
        assert bench.catalog.describe("b").seconds_left == pytest.approx(95, abs=5)
        await bench.ask("b", keep_alive=0)
        may_end.set()
        await asyncio.sleep(0.2)
        assert bench.events == "+a +b +c -c -b -a"

    run(check, idle_timeout=0.1)


def test_a_model_whose_engine_gives_up_is_loaded_afresh(run):
    async def check(bench):
        bench.catalog._entries["a"].service.supervision.set_result(None)
        assert (await bench.ask("a"), bench.events) == ("a", "+a -a +a")

    run(check)


def test_the_limits_are_for_the_whole_server(run):
    async def check(bench):
        with bench.catalog.admit(Trace()) as first, bench.catalog.admit(Trace()) as second:
            first.select("a").charge(70)
            with pytest.raises(OverloadedError, match="bytes"):
                second.select("b").charge(70)
            with pytest.raises(OverloadedError, match="2 requests"):
                await bench.ask("c")

    run(check, settings=Settings(max_queued_requests=2, max_queued_bytes=100))


def test_a_shutdown_ends_a_waiting_request(run):
    async def check(bench):
        bench.loader.may_load.clear()
        task, _ = await bench.begin("b")
        await bench.catalog.aclose()
        with pytest.raises(UnavailableError, match="shut down"):
            await task

    run(check)


@pytest.mark.parametrize("seed", range(5))
def test_random_traffic_is_all_answered_by_the_right_model(run, seed):
    generator = random.Random(seed)
    sizes = {name: generator.randint(2, 8) for name in "abcde"}

    async def pause():
        for _ in range(generator.randrange(10)):
            await asyncio.sleep(0)

    async def call(bench):
        for _ in range(40):
            name = generator.choice(list(sizes))
            may_end = asyncio.Event()
            task = asyncio.create_task(bench.ask(name, may_end, generator.choice([None, 0])))
            await pause()
            if generator.random() < 0.2:
                task.cancel()
            may_end.set()
            with suppress(asyncio.CancelledError):
                assert await task == name
            assert [bench.state(other) for other in sizes].count("loaded") <= 3

    async def check(bench):
        await asyncio.gather(*(call(bench) for _ in range(8)))
        assert len(bench.loader.events) > 20

    run(check, sizes, max_loaded_models=3)
