import pytest

from foveal.engine.messages import EngineCoreOutput, EngineCoreOutputs
from foveal.engine.watchdog import LoadWatchdog, StepWatchdog

BUSY = EngineCoreOutputs([EngineCoreOutput(0)], num_running=1)
STUCK = EngineCoreOutputs(num_waiting=1)


@pytest.mark.parametrize(
    ("step", "expiry"), [(None, 11), (STUCK, 11), (BUSY, None), (EngineCoreOutputs(), None)]
)
def test_only_the_engines_progress_resets_the_clock(step, expiry):
    now = [0]
    watchdog, expired = StepWatchdog(10, lambda: now[0]), []
    for now[0] in range(100):
        watchdog.on_submit()
        if step:
            watchdog.on_step(step, has_open_requests=False)
        expired += now * watchdog.has_expired
    assert min(expired, default=None) == expiry


@pytest.mark.parametrize(
    ("cpu_use", "growth", "found"),
    [(0, 0, 11), (1, 0, 601), (0, 4096, None)],
    ids=["blocked", "spinning", "reading slowly"],
)
def test_a_load_has_hung_only_if_it_makes_no_progress(cpu_use, growth, found):
    now = [0]
    watchdog = LoadWatchdog(0, 10, lambda: now[0])
    watchdog._measure = lambda: (cpu_use * now[0], growth * now[0])
    hangs = (now[0] for now[0] in range(5000) if watchdog.find_hang())
    assert next(hangs, None) == found
