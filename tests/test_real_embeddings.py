"""EmbeddingGemma 2's real weights, through a real server. The first run downloads them."""

import base64
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from foveal.cli.search import MODEL
from tests.helpers import SAMPLES, encoded
from tests.pooling_models import PoolingReference, assert_close
from tests.servers import Server, run_foveal

pytestmark = pytest.mark.slow
FEW_TOKENS = 70  # for an image, which then takes a second


@pytest.fixture(scope="module")
def gemma():
    with Server(MODEL, "--max-image-tokens", str(FEW_TOKENS)) as running:
        yield running


def test_a_mixed_batch_equals_transformers(gemma):
    reference = PoolingReference(MODEL)
    cat = Image.fromarray(np.asarray(Image.open(SAMPLES / "cat.png")))  # without its profile
    picture = {"image": base64.b64encode(encoded(cat)).decode()}
    long_text = "Grüße aus Köln. " * 130  # past the sliding window
    reply = gemma.client.embeddings.create(
        model=MODEL,
        input=["a cat", picture, long_text],
        extra_body={"input_type": "query", "mm_processor_kwargs": {"max_soft_tokens": FEW_TOKENS}},
    )
    prompt = "task: search result | query: "
    expected = [
        reference.embed(prompt + "a cat"),
        reference.embed(reference.processor.image_token, cat, max_soft_tokens=FEW_TOKENS),
        reference.embed(prompt + long_text),
    ]
    assert_close([one.embedding for one in reply.data], expected, tolerance=1e-4)


@pytest.mark.parametrize(
    ("words", "name"), [("a cat", "cat.png"), ("bread and coffee", "receipt.pdf")]
)
def test_search_finds_a_sample(gemma, tmp_path_factory, words, name):
    index = tmp_path_factory.getbasetemp() / "samples.sqlite"
    options = ["--json", "--top", "1", "--index", index, "--server", gemma.url]
    result = run_foveal("search", words, SAMPLES, *options, text=True)
    assert json.loads(result.stdout)["source"] == str(SAMPLES / name)


@pytest.mark.large
def test_the_sample_answers_from_a_folder_of_pdfs(tmp_path):
    shutil.copy(SAMPLES / "receipt.pdf", tmp_path)
    command = [sys.executable, SAMPLES / "ask_pdfs.py", "What is the total?", tmp_path]
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / ".cache")}
    assert "7.75" in subprocess.check_output(command, env=env, text=True)
