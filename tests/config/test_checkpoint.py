import shutil
import socket

import huggingface_hub
import pytest
from huggingface_hub.utils import tqdm as hub_bar
from huggingface_hub.utils.tqdm import progress_bar_states

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.service.input_processor import load_processor
from tests.servers import run_foveal


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_the_weights_get_a_bar_and_only_on_a_terminal(
    tmp_path, monkeypatch, capsys, is_terminal
):
    def download(name, allow_patterns, **_):
        hub_bar(total=1, desc=allow_patterns[0]).close()
        (tmp_path / allow_patterns[0].replace("*", "config")).write_text("{}")
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setitem(progress_bar_states, "_global", True)
    Checkpoint.find("someone/model").fetch_weights()
    shown = capsys.readouterr().err
    assert ("safetensors" in shown, "json" in shown) == (is_terminal, False)


def test_a_hub_that_never_answers_ends_the_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_DOWNLOAD_TIMEOUT": "1"}
        done = run_foveal("render", "-p", "Hi.", "--model", "someone/model", env=env, timeout=120)
    assert done.returncode == 1
    assert b"could not be downloaded" in done.stderr


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_named_as_one(tiny_model, tmp_path, file):
    folder = shutil.copytree(tiny_model, tmp_path / "clone")
    (folder / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(ConfigError, match=f"{file} of .* is only a Git LFS pointer"):
        load_processor(Settings(model=folder)).family.checkpoint.check_weights()
