"""Several models on one port, through a real server that has room for two."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import ollama
import psutil
import pytest

from tests import zoo
from tests.engines import Reference
from tests.helpers import ask, encoded, image, picture, wait_until
from tests.pooling_models import assert_close
from tests.servers import Server, are_gone, error_of, run_foveal

LOOK = ask(image(picture()), "Why?")
HELLO = ask("Hello.")


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return zoo.text_only(tmp_path_factory.mktemp("text"), "qwen3")


@pytest.fixture(scope="module")
def several(tiny_model, text_model, embedder_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    cut = shutil.copytree(tiny_model, folder / "cut")
    (cut / "model.safetensors").write_bytes(b"cut")
    models = [
        {"model": str(text_model), "served-model-name": ["text", "007"], "max-model-len": 200},
        {"model": str(tiny_model), "served-model-name": "vision"},
        {"model": str(embedder_folder), "served-model-name": "embedder"},
        {"model": str(cut), "served-model-name": "cut"},
    ]
    (folder / "serve.yaml").write_text(json.dumps({"models": models, "max-loaded-models": 2}))
    with Server("--config", folder / "serve.yaml") as server:
        yield server
        descendants = psutil.Process(server.process.pid).children(recursive=True)
    assert are_gone(descendants)


def cards(server):
    return {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}


def loaded(server):
    return {model["name"] for model in server.http.get("/api/ps").json()["models"]}


def say(server, model, messages):
    reply = server.post(messages, model=model, temperature=0).json()
    assert reply["model"] == model
    return reply["choices"][0]["message"]["content"]


def embed(server, text):
    return server.client.embeddings.create(model="embedder", input=text).data[0].embedding


def test_each_request_gets_its_own_models_answer(several, server, text_model, embedder_reference):
    reference = Reference(text_model)
    token_ids, _ = reference.generate(reference.inputs(HELLO), 12)
    calls = [
        lambda: say(several, "vision", LOOK),
        lambda: several.post(HELLO, model="007", temperature=0, return_token_ids=True).json(),
        lambda: embed(several, "a cat"),
    ] * 3
    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(lambda call: call(), calls))
    assert results[0::3] == [server.say(LOOK)] * 3
    assert [reply["choices"][0]["token_ids"] for reply in results[1::3]] == [token_ids] * 3
    assert_close(results[2::3], [embedder_reference.embed("a cat")] * 3)

    assert len(loaded(several)) == 2
    assert len(several.children("foveal.engine.fork_server")[0].children()) == 2
    assert len(several.children("foveal.mm.decode")) <= 3
    listed = cards(several)
    assert listed["007"]["max_model_len"] == 200
    assert listed["vision"]["capabilities"] == ["completion", "tools", "vision"]
    assert listed["embedder"]["capabilities"] == ["embedding", "rerank", "vision"]
    assert " model=embedder " in several.log
    metrics = several.http.get("/metrics").text
    assert 'foveal:generation_tokens_total{model_name="embedder"} 0.0' in metrics
    assert 'foveal:generation_tokens_total{model_name="text"} 0.0' not in metrics


def test_a_wrong_request_loads_and_unloads_nothing(several, tiny_model):
    before = loaded(several)
    for name in ("other", str(tiny_model), "HuggingFaceTB/SmolLM2-135M-Instruct"):
        assert "'text' or 'vision'" in several.refusal(HELLO, 404, model=name)["message"]
    assert "'text' can" in several.refusal(HELLO, model="embedder")["message"]
    assert "'vision' can" in several.refusal(LOOK, model="text")["message"]
    error = several.refusal(HELLO, 500, model="cut")
    status = cards(several)["cut"]["status"]
    assert (error["code"], status["value"]) == ("load_failed", "failed")
    assert "model.safetensors" in status["error"] in error["message"]
    assert '"cut"' not in several.http.get("/api/tags").text
    assert loaded(several) == before
    assert several.is_healthy()


def test_ollamas_client_loads_and_unloads(several):
    client = ollama.Client(several.url, trust_env=False)
    assert client.generate("text", keep_alive="1h").done_reason == "load"
    (running,) = (model for model in client.ps().models if model.model == "text")
    assert running.context_length == 200
    assert (running.expires_at - running.expires_at.now().astimezone()).seconds > 3500
    assert client.chat("text", keep_alive=0).done_reason == "unload"
    wait_until(lambda: "text" not in loaded(several))
    assert client.show("text").capabilities[0] == "completion"
    assert "text" not in loaded(several)
    assert client.generate("text", "Hi.", options={"num_predict": 1}).load_duration > 0
    client.close()


def test_each_command_finds_a_model_that_can_do_its_work(several, server, tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(picture()))

    def run(*args, **options):
        env = {"FOVEAL_SERVER": several.url, "XDG_CACHE_HOME": str(tmp_path / ".cache")}
        return run_foveal(*args, env=env, cwd=tmp_path, text=True, **options)

    def answer(server, messages, **fields):
        return server.say(messages, max_tokens=5, ignore_eos=False, **fields).strip()

    described = run("describe-image", "a.png", "-p", "Why?", "--max-tokens", 5)
    assert described.stdout.strip() == answer(server, LOOK)
    assert run("search", "--like", "a.png", ".").stdout == "1.000  a.png\n"
    chat = run("chat", "--max-tokens", 5, input="/model other\n/model vision\n/model\nHello.\n")
    assert chat.stdout.strip() == answer(server, HELLO)
    assert "'other' is not served there" in chat.stderr
    assert "  007\n* vision\n" in chat.stderr
    assert "embedding, rerank, vision" in run("models").stdout


@pytest.mark.slow
def test_every_model_comes_back_after_the_process_that_forked_them_is_killed(several):
    expected = say(several, "text", HELLO)
    vector = embed(several, "a")
    (forker,) = several.children("foveal.engine.fork_server")
    engines = forker.children()
    forker.kill()
    assert are_gone(engines)
    assert say(several, "vision", LOOK)
    wait_until(
        lambda: several.http.post("/api/embed", json={"model": "embedder", "input": "a"}).is_success
    )
    assert embed(several, "a") == vector
    assert say(several, "text", HELLO) == expected
    assert "The engine of embedder stopped unexpectedly" in several.log


@pytest.mark.slow
def test_a_lone_model_is_unloaded_when_idle_and_may_span_ranks(tiny_model, server):
    with Server(tiny_model, "--idle-timeout", 0.5, "--tensor-parallel-size", 2) as idle:
        wait_until(lambda: not idle.children("foveal.engine.fork_server")[0].children())
        assert idle.is_healthy()
        assert idle.say(LOOK) == server.say(LOOK)
        assert idle.metric("model_loads_total") == 2
        assert error_of(idle.post(HELLO, model="other"), 404)
