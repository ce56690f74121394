import argparse
import asyncio
import json
import os
import pty
import re
import shutil
import socket
import subprocess
from contextlib import suppress

import pytest
import torch

from foveal import RequestError
from foveal.cli import render
from tests import zoo
from tests.helpers import SAMPLES, ask, copy_with, encoded, image, matrix, picture
from tests.servers import FOVEAL, run_foveal, site

PNG = encoded(picture())


def failure(*args, **options):
    """The one line that a failed command ends with."""
    done = run_foveal(*args, text=True, timeout=200, **options)
    *before, last = done.stderr.splitlines()
    assert done.returncode == 1
    assert all("INFO Loading" in line for line in before), done.stderr
    assert last.startswith("error: ")
    return last


@pytest.mark.parametrize(
    "command", [[], ["describe-image"], ["serve"], ["render"], ["models"], ["bench"], ["doctor"]]
)
def test_help_imports_no_model_library(command):
    done = run_foveal(*command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("usage: foveal")
    assert "foveal.config.settings" in imported
    assert not imported & {"torch", "transformers", "numba", "numpy", "fastapi", "PIL"}


@pytest.mark.parametrize("source", matrix(["link", "pipe"], quick=["link"]))
def test_describe_image_prints_the_servers_answer(tiny_model, server, source):
    expected = server.say(ask(image(PNG, "low"), "Why?"), max_tokens=5)
    options = ["--model", tiny_model, "-p", "Why?", "--detail", "low", "--max-tokens", 5]
    with site(lambda _: (200, {}, PNG)) as url:
        done = run_foveal("describe-image", url if source == "link" else "-", *options, input=PNG)
    assert done.stdout.decode() == expected.lstrip() + "\n"
    assert done.stderr == b"[cut off after 5 tokens by --max-tokens]\n"
    assert done.returncode == 0


def test_progress_goes_to_a_terminal(tiny_model):
    screen, terminal = pty.openpty()
    command = [*FOVEAL, "describe-image", SAMPLES / "cat.png", "--model", tiny_model]
    answer = subprocess.check_output([*command, "--max-tokens", "3"], stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", 0) as reader, suppress(OSError):
        while chunk := reader.read(4096):
            shown += chunk
    assert b"tile 7 of 7" in shown
    assert b"tile" not in answer


def test_render_shows_what_the_server_would_without_weights(tiny_model, server, tmp_path):
    folder = shutil.copytree(
        tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("model.*")
    )
    request = SAMPLES / "request.json"
    served = server.http.post("/tokenize", content=request.read_bytes()).json()
    shown = run_foveal("render", request, "--model", folder, text=True)
    counts = f"Image 1: 4 tokens, 32 x 32 pixels\nPrompt: {served['count']} tokens\n"
    assert shown.stdout == f"{served['prompt']}\n\n{counts}"
    assert (shown.stderr, shown.returncode) == ("", 0)
    cat = (SAMPLES / "cat.png").read_bytes()
    as_json = run_foveal("render", "-", "--model", folder, "--json", input=cat)
    assert json.loads(as_json.stdout)["images"] == [
        {"tokens": 28, "start": 6, "width": 96, "height": 64}
    ]


@pytest.fixture
def render_file(tiny_model, tmp_path, capsys, monkeypatch):
    """Runs the command in this process, which has imported the libraries already."""
    monkeypatch.setattr("foveal.cli.loop.run_to_end", asyncio.run)  # which closes its loop

    def run(data):
        (tmp_path / "input").write_bytes(data)
        parser = argparse.ArgumentParser()
        render.configure(parser)
        render.run(parser.parse_args([str(tmp_path / "input"), "--model", str(tiny_model)]))
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_render_reads_a_request_in_any_unicode_encoding(render_file, encoding):
    request = ("\r\n" + json.dumps(ask("Café?"), ensure_ascii=False)).encode(encoding)
    assert "User: Café?" in render_file(request)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"messages": [', "as JSON (JSONDecodeError"),
        ('{"a": "é"}'.encode("latin-1"), "as JSON (UnicodeDecodeError"),
        (b"<html>", "an HTML page"),
        (PNG[:60], "PNG file is truncated"),
    ],
)
def test_render_tells_a_broken_request_from_a_broken_image(render_file, data, cause):
    with pytest.raises(RequestError, match=re.escape(cause)):
        render_file(data)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--kv-cache-tokens", 64, "--max-model-len", 512], "use --kv-cache-tokens 512"),
        (["--max-num-seqs", 64, "--max-num-batched-tokens", 8], "use --max-num-batched-tokens 64"),
        (["--max-model-len", 9000], "use --max-model-len 4096"),
        (["--max-num-seqs", 0], "--max-num-seqs must be a whole number above 0"),
        (["--chat-template", "{{ 'nothing' }}"], "cannot show a user's text"),
        (["--allowed-media-domains", "https://a.test"], "host names alone"),
    ],
)
def test_settings_that_cannot_work_fail_before_the_weights(tiny_model, tmp_path, flags, advice):
    folder = shutil.copytree(
        tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("model.*")
    )
    assert advice in failure("serve", folder, "--port", 0, *flags)


def test_a_bad_variable_is_named():
    assert "FOVEAL_PORT must be a port" in failure("serve", env={"FOVEAL_PORT": "eighty"})


def test_a_busy_port_is_named(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"--port {port} is already in use" in failure("serve", tiny_model, "--port", port)


def test_an_unsupported_model_is_refused_with_what_works(tiny_model, tmp_path):
    folder = copy_with(tiny_model, tmp_path / "model", "config.json", model_type="mixtral")
    offered = failure("serve", folder, "--port", 0).split("types: ")[1].rstrip(".").split(", ")
    tested = {name.partition("-")[0] for name in zoo.BUILDERS}
    assert set(offered) == tested | {"embedding_gemma2"}  # which tests/pooling_models.py builds
    assert set(offered) <= set(re.findall(r"\w+", run_foveal("models", text=True).stdout))


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [(404, "RepoNotFound", "check the name"), (403, "GatedRepo", "accept its terms")],
)
def test_a_missing_or_gated_model_is_explained(tmp_path, status, code, advice):
    tokens = []

    def hub(request):
        tokens.append(request.headers["Authorization"])
        return status, {"X-Error-Code": code}, b""

    with site(hub) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_TOKEN": "hf_mine", "NO_PROXY": "*"}
        assert advice in failure("serve", "some/model", "--port", 0, env=env)
    assert "Bearer hf_mine" in tokens


def test_a_missing_picture_is_named_before_the_model_loads(tmp_path):
    assert "gone.jpg: no such file" in failure("describe-image", "gone.jpg", "--model", tmp_path)


def test_doctor_says_what_to_fix():
    healthy = run_foveal("doctor", text=True)
    assert (healthy.returncode, healthy.stderr) == (0, ""), healthy.stdout
    assert "equal to the reference" in healthy.stdout
    assert "--quantization int8: " in healthy.stdout or torch.cuda.is_available()
    sick = run_foveal("doctor", "--device", "cuda:99", text=True)
    assert sick.returncode == 1
    assert "FAIL  device" in sick.stdout
    assert "use --device" in sick.stdout
    assert sick.stdout.endswith("1 to fix.\n")


@pytest.mark.parametrize("flag", ["--allowed-origins", "--allowed-media-domains"])
def test_a_list_flag_does_not_swallow_the_model(tiny_model, flag):
    assert flag in failure("serve", flag, "null", tiny_model.name, cwd=tiny_model.parent)


def test_an_offline_miss_names_the_variable(tmp_path):
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    assert "unset HF_HUB_OFFLINE" in failure("serve", "--port", 0, env=env)


def test_models_lists_what_is_cached_and_a_name_for_each_native_type(tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text('{"model_type": "qwen3"}')
    (snapshot / "model.safetensors").write_bytes(bytes(20_000_000))
    listing = run_foveal("models", env={"HF_HUB_CACHE": str(tmp_path)}, text=True).stdout
    assert re.search(r"(?m)^a/b +0.02 GB +qwen3 +native$", listing)
    assert re.search(r"(?m)^qwen3_vl .* Qwen/Qwen3-VL-4B-Instruct$", listing)
