"""Engines that die, hang or fail in part, and servers that are told to stop."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import ask, encoded, image, picture, wait_until
from tests.servers import Server, are_gone, error_of, paused, run_foveal, text_of

HELLO = ask("Hello.")
# Each of the encoder's two layers takes two seconds, and the two together outlast the timeout.
SLOW_ENCODER = """
import sys, time
if "foveal.engine.worker" in sys.orig_argv:
    from foveal.kernels.cpu import CpuKernels
    attend = CpuKernels.encoder_attention
    def slowly(self, queries, *rest):
        time.sleep(2 * (len(queries) == 16))
        return attend(self, queries, *rest)
    CpuKernels.encoder_attention = slowly
"""


@pytest.fixture(scope="module")
def fragile(tiny_model, processor, tmp_path_factory):
    """Its model makes NaN of any prompt with a ~ in it."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("fragile") / "model")
    weights = load_file(tiny_model / "model.safetensors")
    weights["model.text_model.embed_tokens.weight"][processor.tokenizer.encode("~")] = torch.nan
    save_file(weights, folder / "model.safetensors")
    with Server(folder, "--engine-timeout", 4) as running:
        yield running


def test_one_requests_bad_logits_fail_it_alone(fragile):
    expected = fragile.say(HELLO)
    with paused(fragile.engine):
        before, bad, after = (fragile.chat(chat, stream=True) for chat in (HELLO, ask("~"), HELLO))
    with pytest.raises(openai.APIError, match="not finite"):
        text_of(bad)
    assert text_of(before) == text_of(after) == expected
    assert fragile.refusal(ask("~"), 500)["code"] == "request_failed"
    assert fragile.metric("engine_restarts_total") == 0


@pytest.mark.parametrize(("fault", "cause"), [("kill", "stopped"), ("hang", "--engine-timeout")])
def test_a_lost_engine_fails_open_requests_and_comes_back(fragile, fault, cause):
    expected, engine = fragile.say(HELLO), fragile.engine
    num_restarts = fragile.metric("engine_restarts_total")
    with paused(engine), ThreadPoolExecutor(1) as pool:
        whole = pool.submit(fragile.post, HELLO)
        streams = [fragile.chat(HELLO, stream=True) for _ in range(45)]  # some wait for a place
        if fault == "kill":
            engine.kill()
        for stream in streams:
            with pytest.raises(openai.APIError, match=cause):
                text_of(stream)
        assert error_of(whole.result(), 500)["code"] == "engine_lost"
    assert not fragile.is_healthy()
    assert fragile.http.get("/health/live").status_code == 200
    assert "Retry-After" in fragile.post(HELLO).headers

    wait_until(fragile.is_healthy)
    assert are_gone([engine])
    assert fragile.is_idle(), "nothing is replayed"
    assert fragile.say(HELLO) == expected
    assert fragile.metric("engine_restarts_total") == num_restarts + 1


def test_callers_that_come_and_give_up_do_not_hide_a_hang(fragile):
    wait_until(fragile.is_healthy)
    engine = fragile.engine

    def is_replaced():
        with suppress(openai.APIError):
            fragile.chat(HELLO, stream=True).close()
        return not engine.is_running()

    with paused(engine):
        wait_until(is_replaced, 60)
    wait_until(fragile.is_healthy)
    assert fragile.say(HELLO)


def test_a_first_load_that_hangs_is_stopped(tiny_model, tmp_path):
    hang = 'import sys, time\nif "foveal.engine.worker" in sys.orig_argv: time.sleep(1000)'
    (tmp_path / "sitecustomize.py").write_text(hang)
    flags = "--port", 0, "--engine-timeout", 2
    done = run_foveal("serve", tiny_model, *flags, env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1
    assert b"hung while loading" in done.stderr.splitlines()[-1]


def test_a_decoder_without_memory_is_a_503(fragile):
    photo = ask(image(encoded(picture(size=(5000, 5000)), "JPEG")))
    assert fragile.post(ask(image(picture(9)))).status_code == 200
    for decoder in fragile.children("foveal.mm.decode"):
        decoder.rlimit(psutil.RLIMIT_AS, (decoder.memory_info().vms + 2**24,) * 2)
    assert fragile.refusal(photo, 503)["code"] == "out_of_memory"
    for decoder in fragile.children("foveal.mm.decode"):
        decoder.kill()
    wait_until(lambda: fragile.post(photo).status_code == 200)


def test_a_dead_image_decoder_is_replaced(fragile):
    decoders = fragile.children("foveal.mm.decode")
    for decoder in decoders:
        decoder.kill()
    assert decoders
    assert are_gone(decoders)
    assert fragile.post(ask(image(picture()))).status_code == 200


def test_repeated_failure_exits_with_an_error(tiny_model):
    with Server(tiny_model) as server:

        def has_given_up():
            for engine in server.children("foveal.engine.worker"):
                engine.kill()
            return server.process.poll() is not None

        wait_until(has_given_up)
        assert server.process.returncode == 1
        assert "giving up" in server.log.splitlines()[-1]
        assert "Traceback" not in server.log


@pytest.mark.parametrize("is_quick", [True, False], ids=["within the grace", "past it"])
def test_sigterm_lets_open_requests_finish(tiny_model, is_quick):
    with Server(tiny_model, "--shutdown-grace", 60 if is_quick else 1) as server:
        expected, children, engine = server.say(HELLO), server.children(), server.engine
        with paused(engine):
            stream = server.chat(HELLO, stream=True)
            for process in (server.process, *children):  # as systemd does
                process.terminate()
            if is_quick:
                wait_until(lambda: not server.is_healthy())
                assert server.refusal(HELLO, 503)["code"] == "shutting_down"
            else:
                with pytest.raises(openai.APIError, match="shut down"):
                    text_of(stream)
        if is_quick:
            assert text_of(stream) == expected
        assert server.process.wait(60) == 0
        assert are_gone(children)


# Loaded by every Python process that has its folder on PYTHONPATH.
BROKEN_KERNEL = """
import sys
if "foveal.engine.worker" in sys.orig_argv:
    from foveal.kernels.cpu import CpuKernels

    def attend(self, queries, cache, metadata, *scales, working=CpuKernels.paged_attention):
        if 1 < metadata.queries.max_length < metadata.key_ends.max():
            raise RuntimeError("gcc could not link the cached-prefix kernel")
        return working(self, queries, cache, metadata, *scales)

    CpuKernels.paged_attention = attend
"""


def test_a_kernel_that_cannot_be_built_is_found_before_serving(tiny_model, tmp_path, server):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_KERNEL)
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))}
    chats = [ask(image(picture()), question) for question in ("What is it?", "Where is it?")]
    with Server(tiny_model, env=env) as degraded:
        (warning,) = [line for line in degraded.log.splitlines() if " INFO " not in line]
        assert "gcc could not link" in warning
        assert [degraded.say(chat) for chat in chats] == [server.say(chat) for chat in chats]
        assert degraded.metric("prefix_cache_hits_total")

        # And no child outlives a SIGKILL, even one that is in no state to notice.
        children = degraded.children()
        with paused(degraded.engine):
            degraded.process.kill()
            assert are_gone(children)

    named = run_foveal(
        "serve", tiny_model, "--port", 0, "--device", "cpu", "--kernels", "cpu", env=env
    )
    assert named.returncode == 1
    assert b"gcc could not link" in named.stderr.splitlines()[-1]


def test_a_tile_that_outlasts_the_timeout_is_not_taken_for_a_hang(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_ENCODER)
    with Server(tiny_model, "--engine-timeout", 3, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.chat(ask(image(picture(), "low"))).choices[0].finish_reason == "length"
        assert server.metric("encoder_seconds_sum") > 3
