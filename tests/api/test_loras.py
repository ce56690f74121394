"""Adapters through a real server, whose base model is divided between two ranks."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from foveal import ConfigError, Model, Settings
from foveal.cli.batch.question import Question
from foveal.cli.client.readiness import _read_card
from foveal.cli.describe.results import as_asked
from foveal.config.lora_modules import LoraModule
from foveal.config.named_model import NamedModel
from foveal.service.loras.reader import LoraReader
from tests.engines import Reference
from tests.helpers import ask, copy_with, image, picture, wait_until
from tests.loras import train
from tests.servers import Server, error_of, paused

pytest.importorskip("peft")

LOOK = ask(image(picture(1)), "And:", image(picture(2, (40, 200))), "Why?")


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """A folder with the adapters a and b, and the tokens that PEFT answers with for each."""
    root = tmp_path_factory.mktemp("adapters")
    references = {"base": Reference(tiny_model)}
    references["a"] = train(Reference(tiny_model), root / "a", seed=1)
    references["b"] = train(Reference(tiny_model), root / "b", seed=2, pattern="proj")
    answers = {name: one.generate(one.inputs(LOOK), 6)[0] for name, one in references.items()}
    assert len(set(map(tuple, answers.values()))) == 3
    return SimpleNamespace(root=root, answers=answers)


def serve(tiny_model, adapters, *flags, **options):
    described = json.dumps({"name": "b", "path": str(adapters.root / "b")})
    modules = ["--lora-modules", f"a={adapters.root / 'a'}", described]
    flags = ["--served-model-name", "base", "--enable-lora", *modules, *flags]
    return Server(tiny_model, *flags, **options)


@pytest.fixture(scope="module")
def served(tiny_model, adapters, tmp_path_factory):
    flags = ["--allowed-lora-path", adapters.root, "--max-loras", 1, "--tensor-parallel-size", 2]
    flags += ["--max-num-seqs", 4]
    temporary = tmp_path_factory.mktemp("temporary")
    with serve(tiny_model, adapters, *flags, env={"TMPDIR": str(temporary)}) as server:
        server.copies = lambda: list(temporary.glob("foveal-lora-*/*"))
        yield server
        assert load(server, "last", "a").is_success
        server.process.terminate()
        server.process.wait(30)
        assert not list(temporary.glob("foveal-lora-*"))


def answer(server, model):
    reply = server.post(LOOK, model=model, max_tokens=6, temperature=0, return_token_ids=True)
    assert reply.json().get("model") == model, reply.text
    return reply.json()["choices"][0]["token_ids"]


def load(server, name, path, **fields):
    body = {"lora_name": name, "lora_path": str(path)} | fields
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def list_digests(server):
    """As the commands see them, which resume a file only under the same one."""
    cards = server.http.get("/v1/models").json()["data"]
    question = Question("?", "auto", max_tokens=1)
    return {card["id"]: as_asked(question, _read_card(card)).get("adapter") for card in cards}


def assert_each_gets_its_own(server, adapters):
    names = ["a", "base", "b"] * 2
    with ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: answer(server, name), names))
    assert answers == [adapters.answers[name] for name in names]


def test_each_request_gets_pefts_answer_for_the_adapter_that_it_names(served, adapters):
    assert_each_gets_its_own(served, adapters)
    assert " lora=b " in served.log
    question = {"input": "Hi.", "questions": [{"type": "predicate", "instructions": "So?"}]}
    replies = [served.http.post("/v1/decisions", json=question | {"model": m}) for m in "ab"]
    assert replies[0].json()["answers"] != replies[1].json()["answers"]
    cards = {card["id"]: card for card in served.http.get("/v1/models").json()["data"]}
    assert cards["a"]["root"] == str(adapters.root / "a")
    assert [cards[name].get("parent") for name in ("base", "a", "b")] == [None, "base", "base"]
    tags = served.http.get("/api/tags").json()["models"]
    assert len({model["digest"] for model in tags}) == len(cards)
    assert [model["name"] for model in served.http.get("/api/ps").json()["models"]] == ["base"]


def test_an_adapter_is_loaded_replaced_and_unloaded_and_outlives_its_files(served, adapters):
    folder = shutil.copytree(adapters.root / "a", adapters.root / "latest")
    assert load(served, "new", "latest").text == "Success: LoRA adapter 'new' added successfully."
    shutil.rmtree(folder)
    assert answer(served, "new") == adapters.answers["a"]

    shutil.copytree(adapters.root / "b", folder)
    assert "Set load_inplace" in error_of(load(served, "new", folder), 400)["message"]
    error_of(load(served, "new", "missing", load_inplace=True), 400)
    assert answer(served, "new") == adapters.answers["a"]
    digests = list_digests(served)
    assert digests["new"] == digests["a"] != digests["b"]
    assert load(served, "new", folder, load_inplace=True).is_success
    assert list_digests(served)["new"] == digests["b"]

    with ThreadPoolExecutor(1) as pool:
        with paused(served.engine):
            begun = pool.submit(answer, served, "new")
            wait_until(lambda: served.metric("num_requests_waiting") or begun.done(), 5)
            reply = unload(served, "new")
        assert begun.result() == adapters.answers["b"]
    assert reply.text == "Success: LoRA adapter 'new' removed successfully."
    assert error_of(served.post(LOOK, model="new"), 404)["code"] == "model_not_found"
    assert error_of(unload(served, "new"), 404)["param"] == "lora_name"
    wait_until(lambda: not served.copies(), 5)


def test_the_base_does_not_wait_behind_requests_that_wait_for_a_slot(served, adapters):
    body = {"model": "a", "prompt": "Go", "max_tokens": 900, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor(16) as pool:
        with served.http.stream("POST", "/v1/completions", json=body) as holding:
            lines = holding.iter_lines()
            next(lines)
            waiting = [pool.submit(answer, served, "b") for _ in range(16)]
            wait_until(lambda: served.metric("num_requests_waiting") == 16, 10)
            assert answer(served, "base") == adapters.answers["base"]
            assert not any(reply.done() for reply in waiting)
        assert all(reply.result() == adapters.answers["b"] for reply in waiting)


def test_no_request_reads_outside_the_allowed_folder(served, adapters, tmp_path):
    outside = shutil.copytree(adapters.root / "a", tmp_path / "outside")
    (adapters.root / "link").symlink_to(outside)
    linked = shutil.copytree(outside, adapters.root / "linked")
    (linked / "adapter_model.safetensors").unlink()
    (linked / "adapter_model.safetensors").symlink_to(outside / "adapter_model.safetensors")
    for path in (outside, f"../{tmp_path.name}/outside", "link", "linked", "someone/lora", "a\0"):
        error = error_of(load(served, "new", path), 400)
        assert "is not a folder under --allowed-lora-path" in error["message"]
    for name in ("base", "base:latest", "a:latest"):
        assert "is another model's name" in error_of(load(served, name, "a"), 400)["message"]
    error = error_of(load(served, "new", "a", base_model_name="someone/else"), 400)
    assert "give it a base_model_name from base" in error["message"]
    assert error_of(load(served, "", "a"), 400)["param"] == "lora_name"
    error_of(unload(served, "base"), 404)


def test_the_routes_are_off_by_default(server):
    for reply in (load(server, "new", "a"), unload(server, "tiny")):
        assert "--allowed-lora-path" in error_of(reply, 404)["message"]


@pytest.mark.slow
def test_replicas_take_adapters(tiny_model, adapters):
    with serve(tiny_model, adapters, "--data-parallel-size", 2) as server:
        assert_each_gets_its_own(server, adapters)
        question = {"type": "predicate", "instructions": "So?"}
        reply = server.client.decisions.create(model="a", input="Hi.", questions=[question])
        assert 0 < reply.answers[0].probability < 1 < reply.usage.input_tokens


def test_each_adapter_finds_its_base_among_several_models(tiny_model, adapters, tmp_path, caplog):
    twin = shutil.copytree(tiny_model, tmp_path / "twin")
    folders = {"twin": twin, "tiny": tiny_model}
    models = [NamedModel((n,), Settings(model=f, enable_lora=True)) for n, f in folders.items()]
    reader = LoraReader(models)
    module = LoraModule("a", str(adapters.root / "a"))
    assert reader.read_at_start(module).base == "tiny"
    assert reader.read_at_start(module._replace(base_model_name="twin")).base == "twin"
    changes = {"base_model_name_or_path": "someone/else"}
    stray = copy_with(adapters.root / "a", tmp_path / "stray", "adapter_config.json", **changes)
    with pytest.raises(ConfigError, match="give it a base_model_name from twin, tiny"):
        reader.read_at_start(LoraModule("a", str(stray)))
    assert "trained on" not in caplog.text
    LoraReader(models[:1]).read_at_start(LoraModule("a", str(stray)))
    assert "trained on 'someone/else', not twin" in caplog.text


def test_the_generic_backend_and_the_python_api_say_how_to_serve_an_adapter(tiny_model, adapters):
    settings = Settings(model=tiny_model, enable_lora=True, model_impl="transformers")
    reader = LoraReader([NamedModel(("tiny",), settings)])
    with pytest.raises(ConfigError, match="serve each adapter as a MODEL"):
        reader.read_at_start(LoraModule("a", str(adapters.root / "a")))
    with pytest.raises(ConfigError, match="give the adapter as the model"):
        Model(settings)
