import argparse
import json
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from foveal import ConfigError, Settings
from foveal.cli import pull
from foveal.config.checkpoint import Checkpoint
from tests.config.hub import running_hub

NAME, INDEX = "someone/model", "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "weights/part[2].safetensors"]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def index_of(*shards):
    return {INDEX: {"weight_map": dict(enumerate(shards))}}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has a model with three copies of its weights."""
    others = ["model.safetensors", "model-00001-of-00001.safetensors", "config.json"]
    files = {name: {"is": name} for name in SHARDS + others} | index_of(*SHARDS)
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.add(NAME, write(tmp_path / "model", files))
        yield hub


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("time.sleep", (waits := []).append)
    return waits


def weights_from(hub):
    return sorted(file for file in hub.downloads if file.endswith(".safetensors"))


def test_only_the_shards_in_the_index_are_downloaded(hub):
    for _ in range(2):
        Checkpoint.find(NAME).fetch_weights()
    assert weights_from(hub) == SHARDS


def test_without_an_index_only_the_one_file_is_downloaded(hub, tmp_path):
    (tmp_path / "model" / INDEX).unlink()
    Checkpoint.find(NAME).fetch_weights()
    assert weights_from(hub) == ["model.safetensors"]


def test_a_folder_with_two_copies_uses_the_one_that_transformers_loads(hub, tmp_path):
    files = Checkpoint.find(str(tmp_path / "model")).weight_files()
    assert [path.name for path in files] == ["model.safetensors"]


@pytest.mark.parametrize("lost", [SHARDS[0], INDEX])
def test_offline_a_file_that_the_cache_lacks_is_named(hub, monkeypatch, lost):
    (checkpoint := Checkpoint.find(NAME)).fetch_weights()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    Checkpoint.find(NAME).fetch_weights()
    (checkpoint.folder / lost).resolve().unlink()
    with pytest.raises(ConfigError, match=f"lacks {lost} in the cache; unset HF_HUB_OFFLINE"):
        Checkpoint.find(NAME).fetch_weights()


def test_a_shard_that_the_hub_lacks_is_named(hub, tmp_path):
    (tmp_path / "model" / SHARDS[0]).unlink()
    with pytest.raises(ConfigError, match=f"^{SHARDS[0]} of {NAME} could not be downloaded"):
        Checkpoint.find(NAME).fetch_weights()


@pytest.mark.parametrize("shard", [7, "../other.safetensors", "pytorch_model.bin"])
def test_an_index_that_names_no_shard_is_refused(tmp_path, shard):
    write(tmp_path, {"config.json": {}} | index_of(shard))
    with pytest.raises(ConfigError, match=f"{INDEX} of .* does not map"):
        Checkpoint.find(str(tmp_path)).weight_files()


@pytest.mark.parametrize("path", ["/api/models/", "/tree/", "config.json", SHARDS[0]])
def test_a_429_is_retried(hub, waits, path):
    hub.limits[path] = [{}] * 3
    Checkpoint.find(NAME).fetch_weights()
    assert (hub.limits[path], weights_from(hub)) == ([], SHARDS)
    assert waits[:2] == [1, 2]


def test_a_429_is_waited_out_for_as_long_as_it_asks(hub, waits, caplog):
    hub.limits["/api/models/"] = [{"RateLimit": '"api";r=0;t=55'}, {"Retry-After": 7}]
    Checkpoint.find(NAME)
    assert waits == [7, 56]
    assert f"trying {NAME} again in 7 s" in caplog.text


@pytest.mark.parametrize(("headers", "num_waits"), [({}, 5), ({"Retry-After": 86400}, 0)])
def test_a_limit_that_lasts_ends_the_start(hub, waits, headers, num_waits):
    hub.limits["/api/models/"] = [headers] * 99
    with pytest.raises(ConfigError, match=r"limiting requests \(429\).*HF_TOKEN"):
        Checkpoint.find(NAME)
    assert len(waits) == num_waits


def test_a_silent_hub_stops_the_start(hub, monkeypatch):
    has_given_up = threading.Event()
    answer = hub.answer

    def answer_late(*request):
        has_given_up.wait(30)
        return answer(*request)

    monkeypatch.setattr(hub, "answer", answer_late)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    with pytest.raises(ConfigError, match="could not be downloaded"):
        Checkpoint.find(NAME)
    has_given_up.set()


def test_a_cached_model_does_not_wait_for_the_limit(hub, waits):
    Checkpoint.find(NAME).fetch_weights()
    hub.limits["/"] = [{}] * 99
    Checkpoint.find(NAME).fetch_weights()
    assert (waits, weights_from(hub)) == ([], SHARDS)


def test_an_adapter_brings_its_base_model_at_the_revision_that_it_names(hub, tmp_path):
    config = {"peft_type": "LORA", "base_model_name_or_path": NAME, "revision": "old"}
    files = {"adapter_config.json": config, "adapter_model.safetensors": 1}
    hub.add("someone/lora", write(tmp_path / "lora", files | {"checkpoint-9/a.safetensors": 2}))
    hub.add(NAME, write(tmp_path / "old", {"config.json": {"v": 0}, "model.safetensors": 3}), "old")
    (checkpoint := Checkpoint.find("someone/lora")).fetch_weights()
    assert checkpoint.read_json("config.json") == {"v": 0}
    assert weights_from(hub) == ["adapter_model.safetensors", "model.safetensors"]


def test_pull_fetches_a_revision_that_then_opens_offline(hub, tiny_model, monkeypatch, capsys):
    hub.add(NAME, Path(tiny_model), "v2")
    pull.configure(parser := argparse.ArgumentParser())
    assert pull.run(parser.parse_args([NAME, "--revision", "v2"])) == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = Checkpoint.of(Settings(model=NAME, revision="v2"))
    assert capsys.readouterr().out == f"{checkpoint.folder}\n"
    (weights,) = checkpoint.weight_files()
    assert weights.read_bytes() == Path(tiny_model, "model.safetensors").read_bytes()


def test_a_repositorys_own_weights_are_the_base_of_its_adapter(hub, tmp_path):
    adapter = {"peft_type": "LORA", "base_model_name_or_path": NAME}
    files = {"adapter_config.json": adapter, "config.json": {}, "model.safetensors": {}}
    hub.add("someone/tuned", write(tmp_path / "tuned", files))
    assert Checkpoint.find("someone/tuned").name == "someone/tuned"


def test_a_models_folder_in_the_cache_leads_to_its_snapshot(tmp_path):
    folder = tmp_path / "models--a--b"
    first, second = folder / "snapshots" / "111", folder / "snapshots" / "222"
    write(first, {"config.json": {}})
    assert Checkpoint.find(str(folder)).folder == first
    write(second, {"config.json": {}})
    with pytest.raises(ConfigError, match="--revision with one of 111, 222"):
        Checkpoint.find(str(folder))
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("222\n")
    (folder / "refs" / "v1").write_text("111")
    found = [Checkpoint.find(str(folder), revision).folder for revision in (None, "v1", "111")]
    assert found == [second, first, first]
    with pytest.raises(ConfigError, match="no snapshot of v2"):
        Checkpoint.find(str(folder), "v2")
