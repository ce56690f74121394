"""describe-image on many files. Most runs go through a server, which spares loading a model."""

import fcntl
import json
import os
import subprocess

import jsonschema
import pytest

from foveal.mm.decode import decode
from tests.helpers import ask, document, encoded, image, locked, picture, wait_until
from tests.servers import FOVEAL, run_foveal, site

PDF = document([picture(seed) for seed in (5, 6, 7)])
PICTURES = {
    "a.JPG": encoded(picture(1), "JPEG"),
    "café au lait.png": encoded(picture(2)),
    "inner/c.webp": encoded(picture(3), "WEBP"),
    os.fsdecode(b"latin-\xe9.png"): encoded(picture(4)),
}
OTHERS = {".hidden.png": b"", ".cache/d.png": b"", "notes.md": b"", "._a.JPG": b""}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in (PICTURES | OTHERS).items():
        (path := tmp_path / "photos" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    return tmp_path / "photos"


@pytest.fixture
def describe(server):
    def run(*args, **options):
        usual = ["--server", server.url, "-p", "Why?", "--max-tokens", 6]
        done = run_foveal("describe-image", *usual, *args, **options)
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run


def expected(server, source):
    return server.say(ask(image(source), "Why?"), max_tokens=6, ignore_eos=False).strip()


def rows(path="out.jsonl"):
    with open(path, "rb") as file:
        return [json.loads(line) for line in file]


def content(path="out.jsonl"):
    with open(path, "rb") as file:
        return file.read()


@pytest.mark.parametrize("is_served", [False, True])
def test_files_folders_links_and_pages(folder, server, tiny_model, is_served):
    (folder / "bad.png").write_bytes(b"<html>")
    (folder / "doc.pdf").write_bytes(PDF)
    (folder / "locked.pdf").write_bytes(locked(PDF))
    (folder / "scan.TIF").write_bytes(document([picture(8), picture(9)], "TIFF"))
    where = ["--server", server.url] if is_served else ["--model", tiny_model]
    with site(lambda _: (200, {}, encoded(picture(10)))) as url:
        inputs = ["photos/", "./photos/a.JPG", "-p", "Why?", url, "gone.png", "-o", "out.jsonl"]
        done = run_foveal("describe-image", *inputs, *where, "--max_tokens=6", "--pages", "1,3-")

    shown = {(f"photos/{name}", None): data for name, data in PICTURES.items()}
    shown |= {("photos/doc.pdf", page): decode(PDF, 10**8, page) for page in (1, 3)}
    shown |= {("photos/scan.TIF", 1): picture(8), (url, None): picture(10)}
    answers = {(r["source"], r.get("page")): r["text"] for r in rows() if "text" in r}
    assert answers == {key: expected(server, source) for key, source in shown.items()}
    errors = {r["source"]: r["error"] for r in rows() if "error" in r}
    causes = {"photos/bad.png": "HTML", "photos/locked.pdf": "encrypted", "gone.png": "No such"}
    assert all(cause in errors[source] for source, cause in causes.items())
    assert (len(rows()), done.returncode, done.stdout) == (11, 1, b"")
    assert done.stderr.endswith(b", 3 failed.\n")


def test_a_killed_run_is_taken_up_where_it_stopped(folder, server, describe):
    for seed in range(30):
        (folder / f"more-{seed}.png").write_bytes(encoded(picture(100 + seed)))
    (folder / "0.png").write_bytes(b"")
    flags = ["--server", server.url, "-p", "Why?", "--max-tokens", "200", "--concurrency", "1"]
    with subprocess.Popen([*FOVEAL, "describe-image", "photos", "-o", "out.jsonl", *flags]) as run:
        wait_until(lambda: os.path.exists("out.jsonl") and content().count(b"\n") >= 4)
        run.kill()
    failed, *good, torn = content().splitlines(keepends=True)
    (folder.parent / "out.jsonl").write_bytes(b"".join([failed, *good, torn[:-30]]))
    (folder / "0.png").write_bytes(encoded(picture(0)))

    status, _, said = describe(folder, "-o", "out.jsonl")
    assert (status, said.count(f"{len(good)} done before")) == (0, 1)
    assert content().startswith(b"".join(good))
    assert len(rows()) == len({os.path.realpath(r["source"]) for r in rows() if "text" in r}) == 35


STORED = (
    b'{"source": "photos/a.JPG", "text": "A cat.", "finish_reason": "stop", "usage": '
    b'{"prompt_tokens": 80, "completion_tokens": 4, "total_tokens": 84}, "asked": '
    b'{"model": "tiny", "prompt": "Why?", "detail": "auto"}, "format": 1}\n'
    b'{"source": "other.pdf", "page": 2, "error": "It failed.", "asked": '
    b'{"model": "tiny", "prompt": "Why?", "detail": "auto"}, "format": 1}'
)


def test_format_1_is_read_and_written(folder, describe):
    (folder.parent / "out.jsonl").write_bytes(STORED)
    assert describe("photos", "-o", "out.jsonl", "--sidecar")[0] == 0
    assert content().startswith(STORED + b"\n")
    old, _, new, *others = rows()
    assert (len(others), new["asked"]) == (2, old["asked"])
    assert list(new) == [*old, "sha256", "stamp"]
    assert new["usage"].keys() == old["usage"].keys()
    assert (folder / "a.txt").read_text() == "A cat.\n"


def test_with_nothing_left_to_do_no_model_is_loaded(folder):
    (folder.parent / "out.jsonl").write_bytes(STORED)
    flags = ["-o", "out.jsonl", "-p", "Why?", "--model", "tiny"]
    done = run_foveal("describe-image", "photos/a.JPG", *flags, env={"HF_HUB_OFFLINE": "1"})
    assert (done.returncode, done.stderr) == (0, b"0 answered, 1 done before.\n")


@pytest.mark.parametrize(
    ("stored", "flags", "cause"),
    [
        (STORED, ["-p", "How?"], "another prompt ('Why?', not 'How?')"),
        (STORED, ["--detail", "low"], "another detail"),
        (STORED.replace(b"tiny", b"huge"), [], "another model"),
        (STORED.replace(b": 1}", b": 2}"), [], "a later foveal"),
        (b"My diary", [], "Line 1 of"),
        (b'{"mine": 1}', [], "Line 1 of"),
        (STORED[:50] + b"\n" + STORED, [], "Line 1 of"),
    ],
)
def test_a_file_of_other_results_is_left_alone(folder, describe, stored, flags, cause):
    (folder.parent / "out.jsonl").write_bytes(stored)
    status, _, said = describe("photos", "-o", "out.jsonl", *flags)
    assert (status, content()) == (1, stored)
    assert cause in said


def test_two_runs_do_not_share_a_file(folder, describe):
    with open("out.jsonl", "wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in describe("photos", "-o", "out.jsonl")[2]


def test_sidecars_replace_nothing_unless_told(folder, server, describe):
    (folder / "café au lait.txt").write_text("Mine.")
    (folder / "a.png").write_bytes(encoded(picture(11)))
    (folder / "doc.pdf").write_bytes(PDF)
    for output in ([], ["-o", "out.jsonl"]):
        assert describe("photos", "--sidecar", *output)[:2] == (0, "")
        assert (folder / "café au lait.txt").read_text() == "Mine."
    assert content(folder / "a.png.txt").decode() == expected(server, picture(11)) + "\n"
    assert all((folder / name).exists() for name in ("a.JPG.txt", "inner/c.txt", "doc.page-3.txt"))
    describe("photos", "--sidecar", "--overwrite")
    assert content(folder / "café au lait.txt").decode() == expected(server, picture(2)) + "\n"


def test_a_sidecars_name_does_not_depend_on_the_run(folder, describe):
    (folder / "a.png").write_bytes(encoded(picture(9)))
    (folder / "café au lait.pdf").write_bytes(PDF)
    for name in ("a.JPG", "a.png", "café au lait.png"):
        assert describe(folder / name, "--sidecar")[0] == 0
    made = {path.name for path in folder.glob("*.txt")}
    assert made == {"a.JPG.txt", "a.png.txt", "café au lait.txt"}


def test_names_that_are_alike_each_get_their_own_sidecar(tmp_path, server, describe):
    names = {"b.gif": "b.gif", "b.bmp": "b.bmp", "b.gif.bmp": "b.gif.bmp", "c.jpg": "c"}
    for seed, name in enumerate(names):
        (tmp_path / name).write_bytes(encoded(picture(seed)))
    (tmp_path / "c.pdf").write_bytes(PDF)
    assert describe(tmp_path, "--sidecar", "--concurrency", 1)[2].startswith("7 answered")
    for seed, stem in enumerate(names.values()):
        assert (tmp_path / f"{stem}.txt").read_text() == expected(server, picture(seed)) + "\n"


def test_links_to_folders_are_followed_and_pages_leave_pictures_alone(folder, describe):
    os.mkdir("links")
    os.symlink(folder, "links/photos")
    os.symlink("..", "links/photos/inner/up")
    assert describe("links", "--pages", 2, "-o", "out.jsonl")[0] == 0
    assert {row["source"] for row in rows()} == {f"links/photos/{name}" for name in PICTURES}


def test_standard_input_is_never_done_before(folder, describe):
    for data in list(PICTURES.values())[:2]:
        describe("-", "-o", "out.jsonl", input=data)
    assert len(rows()) == 2


def test_answers_are_held_to_a_schema(folder, describe):
    schema = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "type": "object"}
    (folder / "schema.json").write_text(json.dumps(schema))
    flags = ["--schema", "photos/schema.json", "-o", "out.jsonl"]
    status, _, said = describe("photos", *flags)
    assert (status, said.count("the JSON was cut off. Raise --max-tokens.")) == (1, 4)
    assert describe("photos", *flags, "--max-tokens", 30)[0] == 0
    assert len(rows()) == 4
    for row in rows():
        jsonschema.validate(json.loads(row["text"]), schema)

    (folder / "schema.json").write_text('{"type": "wide"}')
    status, _, said = describe("photos", *flags[:2])
    assert (status, said.count("\n")) == (1, 1)
    assert said.startswith("error: --schema: cannot be enforced")


def test_without_a_file_answers_go_to_standard_output(folder, server, describe):
    assert describe("photos/a.JPG")[1].strip() == expected(server, PICTURES["a.JPG"])
    assert describe("-", "--pages", "2", input=PDF)[1].startswith("-, page 2: ")
    assert json.loads(describe("photos/a.JPG", "-o", "-")[1])["source"] == "photos/a.JPG"


def test_asking_a_server_imports_no_model_library(folder, describe):
    said = describe("photos/a.JPG", env={"PYTHONPROFILEIMPORTTIME": "1"})[2]
    imported = {line.split("|")[-1].strip() for line in said.splitlines()}
    assert "httpx" in imported
    assert not imported & {"torch", "transformers", "numba", "fastapi"}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["photos", "-o", ""], "--output is empty"),
        (["photos", "--pages", "3-1"], "--pages must be"),
        (["photos/a.JPG", "--pages", "2"], "it has 1 page, which --pages does not select"),
        (["photos", "--overwrite"], "goes with --sidecar"),
        (["http://127.0.0.1/a.png", "--sidecar"], "needs local files"),
        (["photos", "--dtype", "float32"], "--dtype cannot be used with --server"),
        (["photos", "--model", "other"], "'other' is not served here"),
        (["photos", "-o", "nowhere/out.jsonl"], "cannot be written"),
        (["photos", "--schema", "photos/a.JPG"], "--schema: is not valid JSON"),
        (["empty"], "no images or PDFs in empty"),
    ],
)
def test_a_run_that_cannot_work_ends_in_one_line(folder, describe, args, cause):
    os.mkdir("empty")
    status, _, said = describe(*args)
    assert (status, said.count("\n")) == (1, 1)
    assert cause in said
