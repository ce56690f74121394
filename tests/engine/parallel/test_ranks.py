"""Two real processes on gloo."""

import os
from itertools import count

import openai
import pytest

from tests import zoo
from tests.engines import Reference
from tests.helpers import ask, image, matrix, picture, wait_until
from tests.servers import Server, are_gone, error_of, paused, run_foveal, text_of

CHAT = ask(image(picture(1)), "And:", image(picture(2, (40, 200))), "Compare them.")
SEEDS = count(10)
LONG = "The quick brown fox jumps over the lazy dog. " * 4
# While a file named for a stage and a rank exists, an allocation fails there. It holds how many
# calls succeed first. "inputs" and "layer" fail only for a long prompt.
FAULTS = """
import os, sys
from pathlib import Path
MODULES = ["foveal.engine.worker", "foveal.engine.parallel.worker"]
if ranks := [rank for rank, module in enumerate(MODULES) if module in sys.orig_argv]:
    os.environ.setdefault("GOMP_SPINCOUNT", "500")
    import pickle, torch
    from foveal.engine.parallel import communication
    from foveal.engine.parallel.runner import TileShare
    from foveal.engine.runner.columns import PackedBatch
    from foveal.kernels.cpu.graph import Graph
    from foveal.models.decoder import Decoder
    from foveal.models.layers.decoder_layer import DecoderLayer
    from foveal.models.vision.encoder import TransformersEncoder

    def spoil(stage, owner, name, is_doomed=lambda *_: True):
        work, switch = getattr(owner, name), Path(__file__).with_name(f"{stage} {ranks[0]}")
        def spoiled(*args, **options):
            if switch.exists() and is_doomed(*args):
                if not (num_left := int(switch.read_text())):
                    torch.empty(2**60, dtype=torch.uint8)
                switch.write_text(str(num_left - 1))
            return work(*args, **options)
        setattr(owner, name, spoiled)

    spoil("batch", PackedBatch, "empty")
    spoil("inputs", Decoder, "prepare_inputs", lambda _, batch: len(batch.token_ids) > 60)
    spoil("layer", DecoderLayer, "attend", lambda _, residual, *__: len(residual) > 60)
    spoil("logits", Decoder, "compute_logits")
    spoil("graph", Graph, "replay", lambda _: sys._getframe(2).f_code.co_name == "replay")
    spoil("encoder", TransformersEncoder, "encode")
    spoil("embeddings", communication, "allocate_like")
    spoil("send", pickle, "dumps", lambda message, *_: isinstance(message, list | TileShare))
    spoil("receive", pickle, "loads")
"""


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "sitecustomize.py").write_text(FAULTS)
    return folder


@pytest.fixture
def fail_allocation(faults):
    """Makes a stage fail on some ranks, and returns a function that mends it."""
    switches = []

    def mend():
        while switches:
            switches.pop().unlink()

    def fail(stage, failing_ranks, after=0):
        for rank in failing_ranks:
            switches.append(faults / f"{stage} {rank}")
            switches[-1].write_text(str(after))
        return mend

    yield fail
    mend()


@pytest.fixture(scope="module", params=matrix(["idefics3", "qwen3_5_moe"], quick=["idefics3"]))
def ranks(request, tmp_path_factory, faults):
    """A dense decoder with three KV heads, and a hybrid one with experts."""
    folder = zoo.BUILDERS[request.param](tmp_path_factory.mktemp(request.param))
    env = {"PYTHONPATH": os.pathsep.join([str(faults), os.environ.get("PYTHONPATH", "")])}
    with Server(folder, "--tensor-parallel-size", 2, env=env) as server:
        yield server


def test_two_ranks_give_transformers_logits(ranks):
    assert "decode graphs" in ranks.log
    reference = Reference(ranks.model)
    _, expected = reference.generate(reference.inputs(CHAT), 12)
    (choice,) = ranks.chat(CHAT, logprobs=True, top_logprobs=5).choices
    for token, values in zip(choice.logprobs.content, expected.topk(5).values, strict=True):
        ours = [other.logprob for other in token.top_logprobs]
        assert ours == pytest.approx(values.tolist(), abs=2e-4)


def new_image():
    """One that no cache has."""
    return image(picture(next(SEEDS)))


def top_logprobs(reply):
    return [token.logprob for token in reply.choices[0].logprobs.content]


@pytest.mark.parametrize("failing_ranks", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize(
    ("stage", "after"),
    [
        ("inputs", 0),
        ("layer", 1),
        ("logits", 0),
        ("graph", 0),
        ("graph", 3),
        ("encoder", 0),
    ],
)
def test_a_failed_allocation_costs_one_request(ranks, fail_allocation, stage, after, failing_ranks):
    expected = top_logprobs(ranks.chat(CHAT, logprobs=True))
    engine = ranks.engine
    mend = fail_allocation(stage, failing_ranks, after)
    reply = ranks.post(ask(new_image(), new_image(), LONG))
    mend()
    # A tile that fails on another rank is tried again alone, and a lone tile is rank 0's.
    if stage == "encoder" and failing_ranks == [1]:
        assert reply.status_code == 200
    else:
        assert error_of(reply, 503)["code"] == "out_of_memory"
    assert top_logprobs(ranks.chat(CHAT, logprobs=True)) == pytest.approx(expected, abs=2e-4)
    assert ranks.engine == engine


def test_a_rank_without_room_for_the_batch_costs_one_request(ranks, fail_allocation):
    expected = ranks.say(CHAT)
    mend = fail_allocation("batch", [1])
    assert error_of(ranks.post(CHAT), 503)["code"] == "out_of_memory"
    mend()
    assert ranks.say(CHAT) == expected


@pytest.mark.parametrize(("stage", "rank"), [("send", 0), ("receive", 1), ("embeddings", 0)])
def test_tiles_without_room_to_travel_stay_on_rank_0(ranks, fail_allocation, stage, rank):
    engine = ranks.engine
    fail_allocation(stage, [rank])
    assert ranks.post(ask(new_image(), new_image())).status_code == 200
    assert ranks.engine == engine


@pytest.mark.parametrize("rank", [0, 1])
def test_the_neighbours_of_a_failed_request_keep_their_answers(ranks, fail_allocation, rank):
    expected = ranks.say(ask("Hi."), max_tokens=200)
    fail_allocation("layer", [rank], after=1)
    stream = ranks.chat(ask("Hi."), max_tokens=200, stream=True)
    assert error_of(ranks.post(ask(f"{rank}. {LONG}")), 503)["code"] == "out_of_memory"
    assert text_of(stream) == expected


@pytest.mark.parametrize("ranks", ["idefics3"], indirect=True)
@pytest.mark.parametrize("lost", matrix([0, 1], quick=[1]))
def test_a_lost_rank_is_a_lost_engine(ranks, lost):
    expected, processes = ranks.say(CHAT), [ranks.engine, *ranks.engine.children()]
    assert len(processes) == 2
    with paused(processes[lost]):
        stream = ranks.chat(CHAT, stream=True)
        processes[lost].kill()
    with pytest.raises(openai.APIError, match="engine stopped"):
        text_of(stream)
    assert are_gone(processes)
    wait_until(ranks.is_healthy)
    assert ranks.say(CHAT) == expected


def test_the_ranks_listen_on_loopback_alone(ranks):
    processes = [ranks.engine, *ranks.engine.children()]
    hosts = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}


def test_a_size_that_cannot_work_stops_the_start(tiny_model):
    done = run_foveal("serve", tiny_model, "--port", 0, "--tensor-parallel-size", 7, text=True)
    assert done.returncode
    assert done.stderr.splitlines()[-1].endswith("use a size from 1 to 6.")
