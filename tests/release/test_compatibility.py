"""What the releases offered still works. The data files here were written by them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli.convert.test_convert import text_of
from tests.cli.mocks import batch_server
from tests.helpers import SAMPLES
from tests.release.surface import surface
from tests.servers import run_foveal, scripted

HERE = Path(__file__).parent
# Each results file, and the arguments of the command that wrote it.
COMMANDS = {
    "captions.jsonl": "cat.png receipt.pdf empty.png rocket.jpg --detail low --max-tokens 16",
    "receipt.jsonl": "receipt.pdf --schema receipt.schema.json --max-image-tokens 64 -p Read.",
}
# The defaults that have changed since the release. CHANGELOG.md has the upgrade step.
CHANGED = {
    "python: Sampling keyword presence_penalty=0",
    "python: Sampling keyword frequency_penalty=0",
    "python: Sampling keyword min_tokens=0",
    "python: Sampling keyword no_repeat_ngram_size=0",
    "python: Settings keyword limit_videos_per_prompt=8",  # it still comes to 8
}


def test_nothing_of_the_released_surface_is_gone_or_changed(server):
    released = (HERE / "surface.txt").read_text().splitlines()
    assert len({line.partition(":")[0] for line in released}) == 6
    assert set(released) - set(surface(server)) == CHANGED


@pytest.fixture
def resume(tmp_path):
    """Runs the command again on a results file with this content, and returns the new content."""
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "empty.png").touch()

    def run(name, content):
        (tmp_path / name).write_bytes(content)
        done = run_foveal("describe-image", *COMMANDS[name].split(), "-o", name, cwd=tmp_path)
        return (tmp_path / name).read_bytes(), done.stderr.decode().splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("name", "summary"),
    [
        ("captions.jsonl", "0 answered, 3 done before, 1 failed."),
        ("receipt.jsonl", "0 answered, 1 done before."),
    ],
)
def test_a_finished_results_file_is_kept_whole(resume, name, summary):
    stored = (HERE / name).read_bytes()
    content, said = resume(name, stored)
    assert sorted(content.splitlines()) == sorted(stored.splitlines())
    assert said == summary


def test_an_interrupted_results_file_gets_only_its_missing_answer(resume):
    *finished, last = (HERE / "captions.jsonl").read_bytes().splitlines(keepends=True)
    content, said = resume("captions.jsonl", b"".join(finished) + last[:40])
    *kept, added = content.splitlines(keepends=True)
    assert sorted(kept) == sorted(finished)
    assert json.loads(added).items() >= json.loads(last).items()
    assert said.startswith("1 answered")


@pytest.mark.parametrize("release", ["f8b1f77", "182456a"])
@pytest.mark.parametrize("place", ["out.jsonl", "photos/out.jsonl"])
def test_a_folders_results_are_kept_from_any_working_folder(tmp_path, release, place):
    photos = tmp_path / "photos"
    photos.mkdir()
    stored = (HERE / f"folder-{release}.jsonl").read_bytes()
    (tmp_path / place).write_bytes(stored)
    for name in ("cat.png", "rocket.jpg", "receipt.pdf"):
        shutil.copy(SAMPLES / name, photos)
    with scripted(lambda _: ("Again.", "stop")) as (url, bodies):
        flags = ["-o", tmp_path / place, "--server", url]
        done = run_foveal("describe-image", ".", *flags, cwd=photos)
    assert done.stderr == b"0 answered, 3 done before.\n"
    assert (bodies, (tmp_path / place).read_bytes()) == ([], stored)


def test_converts_released_page_cache_resumes_whole(tmp_path):
    """The release failed on the rocket, so only that page is left to do."""
    inputs = ["receipt.pdf", "cat.png", "rocket.jpg"]
    for name in inputs:
        shutil.copy(SAMPLES / name, tmp_path)
    stored = (HERE / "pages-182456a.jsonl").read_bytes()
    cache = tmp_path / "out/.pages.jsonl"
    cache.parent.mkdir()
    cache.write_bytes(stored)
    with scripted(lambda _: ("<doctag><text>Now.</text></doctag>", "stop"), "docling") as (url, _):
        done = run_foveal("convert", *inputs, "-o", "out", "--server", url, cwd=tmp_path)
    assert done.stderr == b"1 page converted, 2 done before.\n"
    texts = {path.name: text_of(path) for path in cache.parent.glob("*.md")}
    assert texts == {"receipt.md": "Página 1.\n", "cat.md": "Página 2.\n", "rocket.md": "Now.\n"}
    *finished, _ = stored.splitlines(keepends=True)
    assert cache.read_bytes().startswith(b"".join(finished))


def test_run_batch_resumes_its_released_output_under_the_same_model_only(tmp_path):
    _, *answers, _ = (HERE / "replies.jsonl").read_bytes().splitlines(keepends=True)
    output = tmp_path / "replies.jsonl"
    output.write_bytes(b"".join(answers))

    def resume_under(model):
        with batch_server(model) as (url, _):
            flags = ["-i", HERE / "requests.jsonl", "-o", output, "--server", url]
            return run_foveal("run-batch", *flags, text=True).stderr

    assert "another model ('some/model', not 'other')" in resume_under("other")
    assert output.read_bytes() == b"".join(answers)
    assert resume_under("some/model").endswith("1 answered, 2 done before, 1 failed.\n")
    assert output.read_bytes().startswith(b"".join(answers))
