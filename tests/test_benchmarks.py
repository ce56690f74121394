"""The benchmarks that stand in for a GPU run, and what they count holds. No time is checked."""

import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.gpu import versions
from benchmarks.gpu.__main__ import DEADLINES, run_stage
from tests.helpers import ROOT

WEB_PACKAGES = [
    "fastapi",
    "uvicorn",
    "starlette",
    "openai",
    "prometheus_client",
    "httpx",
    "pi_heif",
]


@pytest.fixture
def run_bare(tmp_path):
    """Runs Python where the web packages cannot be imported, even by its children."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({WEB_PACKAGES}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    return lambda *args: subprocess.check_output([sys.executable, *args], cwd=ROOT, env=env)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_every_stage_of_the_gpu_proof_passes_at_toy_size(run_bare, tmp_path):
    run_bare("-m", "benchmarks.gpu", "--toy", "--patience", "4", "--out", tmp_path)
    results = list(map(json.loads, (tmp_path / "gpu.jsonl").read_text().splitlines()))
    assert [r["stage"] for r in results if "case" not in r and r["passed"]] == list(DEADLINES)
    assert sum(r.get("tokens_compared", 0) for r in results) > 15


@pytest.mark.slow
def test_the_kernels_tests_need_no_web_package(run_bare, tmp_path):
    report = tmp_path / "report.xml"
    chosen = ["tests/kernels/test_backends.py", "-k", "padding_row", "--junit-xml", report]
    run_bare("-m", "pytest", "-n0", "-p", "no:cacheprovider", *chosen)
    cases = ElementTree.parse(report).findall(".//testcase")
    assert cases
    assert [outcome.tag for case in cases for outcome in case] == []  # no failure, and no skip


@pytest.mark.parametrize(
    ("program", "error"),
    [("import time; time.sleep(600)", "stopped after 2 s"), ("raise SystemExit(9)", "status 9")],
)
def test_a_stage_that_hangs_or_dies_is_recorded(tmp_path, program, error):
    assert not run_stage("eager", [[sys.executable, "-c", program]], 2, tmp_path)
    assert error in json.loads((tmp_path / "gpu.jsonl").read_text())["error"]


def test_the_gpu_proof_names_a_library_that_is_too_old(monkeypatch):
    assert versions.find_problems() is None
    real = versions.version
    monkeypatch.setattr(versions, "version", lambda n: "4.57.1" if n == "transformers" else real(n))
    said = r"transformers is 4\.57\.1\. Run: pip install 'transformers\S*>=5\S*'$"
    assert re.search(said, versions.find_problems())


@pytest.mark.slow
def test_the_host_waits_once_in_a_step_and_compiles_nothing_once_it_is_ready():
    command = [sys.executable, "-m", "benchmarks.host", "--json", "--rounds", "1"]
    figures = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert figures["syncs_per_step"] == figures["syncs_per_image_step"] == 1
    assert figures["compiles_after_ready"] == 0
    assert figures["tower_attention_calls"] == 32
