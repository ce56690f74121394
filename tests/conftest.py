import gc
import os
import sys
from functools import cache

os.environ.setdefault("GOMP_SPINCOUNT", "500")  # as in the engine's own process
# Each core has a worker already. Tests that need more threads ask for `two_threads`.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.disable()  # until the tests are collected, since imports create little garbage

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are defined
for name in [name for name in os.environ if name.startswith(("FOVEAL_", "VLLM_"))]:
    del os.environ[name]

from transformers import logging

from tests import tiny, zoo

logging.disable_progress_bar()
if sys.platform == "linux":  # as Triton is
    from benchmarks.gpu import interpreter

    interpreter.speed_up()


def pytest_collection_modifyitems(items):
    """Starts with the longest files, or one worker would finish them while the other is idle."""
    longest = ("test_benchmarks.py", "test_compiles.py", "test_replicas.py")
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


# Each fixture imports what it needs, so that the kernels' tests run without the web packages.


@pytest.fixture
def two_threads():
    """Kernels that are made in the test divide their work."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.idefics3(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def processor(tiny_model):
    from foveal import Settings
    from foveal.service.input_processor import load_processor

    return load_processor(Settings(model=tiny_model))


@pytest.fixture(scope="session")
def server(tiny_model):
    """For the tests that leave a server as they found it."""
    from tests.servers import Server

    flags = ["--served-model-name", "tiny", "--allowed-media-domains", "127.0.0.1"]
    flags += ["--keep-alive-interval", "0.2"]
    with Server(tiny_model, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    from tests.cases import Case

    return cache(lambda name: Case(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(params=zoo.BUILDERS)
def case(request, cases):
    return cases(request.param)


@pytest.fixture(params=zoo.VISION)
def seeing(request, cases):
    return cases(request.param)


@pytest.fixture(scope="session")
def embedder_folder(tmp_path_factory):
    from tests.pooling_models import embedding_gemma2

    return embedding_gemma2(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def embedder_reference(embedder_folder):
    from tests.pooling_models import PoolingReference

    return PoolingReference(embedder_folder)


@pytest.fixture(scope="session")
def embedder(embedder_folder):
    """A server of the tiny EmbeddingGemma 2, for the tests that leave it as they found it."""
    from tests.servers import Server

    flags = ["--served-model-name", "tiny", "--allowed-media-domains", "127.0.0.1"]
    with Server(embedder_folder, *flags, "--limit-mm-per-prompt", "2") as running:
        yield running
