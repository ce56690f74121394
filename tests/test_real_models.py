"""Real weights, through a real server. The first run downloads them."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from foveal import Settings
from tests.engines import Reference
from tests.helpers import SAMPLES, ask, image, video, video_part
from tests.servers import Server

MODEL = Settings().model
NEEDS_CURL = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


@pytest.fixture(scope="module")
def smolvlm():
    with Server(env={"OMP_NUM_THREADS": "2"}) as running:
        yield running


def photo(name):
    return Image.fromarray(np.asarray(Image.open(SAMPLES / name)))  # without its colour profile


def check_against_transformers(server, reference, messages, **options):
    inputs = reference.inputs(messages, **options)
    ids, logprobs = reference.generate(inputs, 16)
    reply = server.chat(messages, max_tokens=16, logprobs=True, skip_special_tokens=False)
    (choice,) = reply.choices
    assert reply.usage.prompt_tokens == inputs["input_ids"].numel()
    assert choice.message.content == reference.processor.decode(ids)
    ours = [entry.logprob for entry in choice.logprobs.content]
    assert ours == pytest.approx(logprobs.amax(-1).tolist(), abs=2e-3)


def test_answers_equal_transformers(smolvlm):
    reference = Reference(MODEL)
    strip = photo("coffee.png").crop((0, 130, 600, 270))  # five tiles, the fewest at full detail
    check_against_transformers(smolvlm, reference, ask(image(strip), "Describe this image."))
    both = ask(
        "First:", image(photo("cat.png"), "low"), "Second:", image(photo("rocket.jpg"), "low")
    )
    check_against_transformers(smolvlm, reference, both, do_image_splitting=False)
    check_against_transformers(smolvlm, reference, ask("Why is the sky blue?"))
    assert "WARNING" not in smolvlm.log


@pytest.mark.large
def test_smolvlm2_equals_transformers():
    name = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    with Server(name) as server:
        messages = ask(image(photo("cat.png"), "low"), "Describe this image.")
        check_against_transformers(server, Reference(name), messages, do_image_splitting=False)


@pytest.mark.parametrize(
    ("command", "word"),
    [
        ([sys.executable, SAMPLES / "client.py"], "cat"),
        ([sys.executable, SAMPLES / "in_process.py"], "cat"),
        pytest.param(["sh", SAMPLES / "curl.sh"], "cat", marks=NEEDS_CURL),
        ([sys.executable, SAMPLES / "typed.py"], "bakery"),
        ([sys.executable, SAMPLES / "decide.py"], "cat 1.00"),
        ([sys.executable, SAMPLES / "agent.py"], "presses Start"),
    ],
    ids=["client", "in_process", "curl", "typed", "decide", "agent"],
)
def test_a_sample_runs_as_it_is(smolvlm, command, word):
    env = os.environ | {"FOVEAL_URL": smolvlm.url, "no_proxy": "127.0.0.1"}
    assert re.search(rf"\b{word}\b", subprocess.check_output(command, env=env, text=True), re.I)


def test_the_sample_request_is_answered(smolvlm):
    reply = smolvlm.http.post(
        "/v1/chat/completions", content=(SAMPLES / "request.json").read_bytes()
    )
    assert "red" in reply.json()["choices"][0]["message"]["content"].lower()


def test_smollm2_equals_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with Server(name) as server:
        messages = [{"role": "user", "content": "Why is the sky blue?"}]
        check_against_transformers(server, Reference(name), messages)
        raw = server.client.completions.create(model=name, prompt="The capital of France is")
        assert raw.choices[0].text.startswith(" Paris")


@pytest.mark.large
def test_smolvlm2_sees_a_video_as_in_transformers():
    name, cat = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct", photo("cat.png")
    clip = video(30, draw=lambda n: cat.crop((4 * n, 20, 4 * n + 320, 260)))
    with Server(name) as server:
        check_against_transformers(server, Reference(name), ask(video_part(clip), "What is this?"))
