"""The whole engine on a pretend GPU: start-up, profile, graphs and running ahead, together."""

import shutil
import sys
import sysconfig
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine.runner import memory, platform
from foveal.engine.scheduling.speculation import AcceptanceRate
from foveal.engine.startup import start_engine
from foveal.kernels import checks, selection
from foveal.kernels.precision import Precision
from foveal.kernels.transfer import Timestamp, download
from foveal.protocol.prompt import Prompt
from tests.drafters import with_mtp_head
from tests.engines import Run, assert_all_same, make_engine, make_prompts
from tests.helpers import ask, image, picture

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="it needs Triton's interpreter"
)

GPU = torch.device("cuda", 0)
SMALL = {
    "dtype": "float32",
    "max_num_seqs": 2,
    "max_num_batched_tokens": 24,
    "max_image_tokens": 8,
    "kv_cache_tokens": 1024,
}


@pytest.fixture
def pretend_gpu():
    from tests.pretend_gpu import pretend_gpu

    return lambda **specifications: pretend_gpu(num_multiprocessors=2, **specifications)


def start(folder, monkeypatch, **settings):
    """The kernels' check and the profile's usual image would take the interpreter minutes."""
    monkeypatch.setattr(checks, "_compare", lambda *_: None)
    monkeypatch.setattr(memory, "_GPU_LIMITS", replace(memory._GPU_LIMITS, max_num_pixels=512))
    return start_engine(Settings(**SMALL | settings), Checkpoint.find(str(folder)))


def test_an_engine_gives_a_cpus_answers_and_waits_only_for_its_tokens(
    cases, pretend_gpu, monkeypatch
):
    case = cases("qwen3_vl")
    prompts = make_prompts(case.processor, ask(image(picture(1, (40, 24))), "This?"), ask("Why?"))
    expected = Run(case.engine(kernels="reference"), prompts, max_tokens=4).tokens
    with pretend_gpu() as card:
        engine, ready = start(case.folder, monkeypatch)
        assert "Running on cuda:0 in float32, triton kernels, decode graphs" in ready.summary
        assert engine.async_scheduling
        card.waits.clear()
        card.num_replays = card.num_event_waits = 0
        run = Run(engine, prompts, max_tokens=4)
    assert_all_same(run, expected)
    assert card.waits == []
    assert 0 < card.num_event_waits <= run.num_steps
    assert card.num_replays


def test_a_drafter_and_its_rollback_run_in_graphs(cases, pretend_gpu, monkeypatch, tmp_path):
    case = cases("qwen3_5")
    with_mtp_head(case.folder, tmp_path)
    monkeypatch.setattr(AcceptanceRate, "estimate_chances", lambda _, length: (9.0,) * length)
    settings = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    settings |= {"max_num_seqs": 1, "limit_mm_per_prompt": 0, "max_num_batched_tokens": 8}
    prompts = [Prompt((5, 6, 7))]
    on_cpu = make_engine(tmp_path, **settings)
    expected_drafts = record_proposals(on_cpu)
    expected = Run(on_cpu, prompts, max_tokens=4).tokens
    with pretend_gpu() as card:
        engine, _ = start(tmp_path, monkeypatch, **settings)
        assert engine.runner.proposer.graphs
        drafts = record_proposals(engine)
        card.waits.clear()
        run = Run(engine, prompts, max_tokens=4)
    assert_all_same(run, expected)
    assert drafts == expected_drafts != []
    assert card.waits == []


def record_proposals(engine):
    drafts = []
    take = engine.scheduler.drafts.take_proposals

    def record(step, proposals):
        drafts.extend(proposals.values())
        take(step, proposals)

    engine.scheduler.drafts.take_proposals = record
    return drafts


def add_across_devices():
    torch.ones(2, device=GPU) + torch.ones(2)


def read_too_soon():
    earlier = Timestamp(GPU)
    values = download(torch.ones(2, device=GPU))
    earlier.wait()
    values.tolist()


def wait_while_capturing():
    x = torch.ones(2, device=GPU)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x[x > 0]


def launch_on_the_host():
    kernels = selection.build("triton", GPU, Precision(torch.float32))
    kernels.add_and_scale(torch.ones(1, 16, device=GPU), torch.ones(1, 16), 1.0)


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        (add_across_devices, "two devices"),
        (read_too_soon, "before the host has waited"),
        (wait_while_capturing, "cannot be captured"),
        (launch_on_the_host, "a tensor on the host"),
    ],
)
def test_the_pretend_gpu_fails_on_a_mistake_that_was_caught(pretend_gpu, mistake, fault):
    with pytest.raises(AssertionError, match=fault), pretend_gpu(), suppress(RuntimeError):
        mistake()


def test_a_replay_repeats_only_what_was_captured(pretend_gpu):
    with pretend_gpu():
        kernels = selection.build("triton", GPU, Precision(torch.float32))
        x = torch.ones(2, device=GPU)
        factors = [2]
        replay = kernels.capture(lambda: x * factors[0])
        x += 1
        factors[0] = 5
        assert replay().tolist() == [4, 4]


@pytest.fixture
def with_a_driver(monkeypatch, tmp_path):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(platform, "_DRIVER_FILES", [tmp_path])
    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("cuda", "said"),
    [("13.0", "too old.*CUDA 13.0 or later.*--device cpu"), (None, "has no CUDA.*--device cpu")],
)
def test_a_gpu_that_torch_cannot_use_stops_the_start(
    with_a_driver, monkeypatch, device, cuda, said
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(ConfigError, match=said):
        platform.choose_device(device)


def test_the_cpu_can_be_asked_for_beside_such_a_gpu(with_a_driver, monkeypatch):
    assert platform.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert platform.choose_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("missing", "remedy"),
    [("compiler", "apt install gcc"), ("headers", r"python3\.\d+-dev"), (None, "reinstall")],
)
def test_a_gpu_never_falls_back_to_the_reference_kernels(
    pretend_gpu, monkeypatch, tmp_path, missing, remedy
):
    def fail(*_):
        raise RuntimeError("gcc returned 1")

    if missing != "headers":
        (tmp_path / "Python.h").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(shutil, "which", lambda name: None if missing == "compiler" else name)
    with pretend_gpu():
        monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)
        with pytest.raises(ConfigError, match=f"gcc returned 1.*{remedy}"):
            selection.select("auto", GPU, Precision(torch.float32), fail)
