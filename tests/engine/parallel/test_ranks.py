"""Two real processes on gloo."""

import openai
import pytest

from tests import zoo
from tests.engines import Reference
from tests.helpers import ask, image, picture, wait_until
from tests.servers import Server, are_gone, paused, run_foveal, text_of

CHAT = ask(image(picture(1)), "And:", image(picture(2, (40, 200))), "Compare them.")


@pytest.fixture(scope="module", params=["idefics3", "qwen3_5_moe"])
def ranks(request, tmp_path_factory):
    """A dense decoder with three KV heads, and a hybrid one with experts."""
    folder = zoo.BUILDERS[request.param](tmp_path_factory.mktemp(request.param))
    with Server(folder, "--tensor-parallel-size", 2) as server:
        yield server


def test_two_ranks_give_transformers_logits(ranks):
    assert "decode graphs" in ranks.log
    reference = Reference(ranks.model)
    _, expected = reference.generate(reference.inputs(CHAT), 12)
    (choice,) = ranks.chat(CHAT, logprobs=True, top_logprobs=5).choices
    for token, values in zip(choice.logprobs.content, expected.topk(5).values, strict=True):
        ours = [other.logprob for other in token.top_logprobs]
        assert ours == pytest.approx(values.tolist(), abs=2e-4)


@pytest.mark.parametrize("ranks", ["idefics3"], indirect=True)
@pytest.mark.parametrize("lost", [0, 1])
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
