"""What a second run of describe-image keeps, replaces and asks again."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.cli.describe.test_batch import rows
from tests.cli.mocks import batch_server
from tests.helpers import document, encoded, picture
from tests.servers import run_foveal

OUTPUTS = ["-o", "out.jsonl", "--csv", "t.csv"]
BAD_KEY = 401, {"error": "Unauthorized"}
BAD_MODEL = 404, {"error": {"message": "No such model.", "param": None, "code": 404}}
BAD_IMAGE = 400, {"error": {"message": "Too wide.", "param": None, "code": None}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work/photos").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    for seed, name in enumerate("abc"):
        Path(f"photos/{name}.bmp").write_bytes(encoded(picture(seed), "BMP"))


def describe(*args, refuse=lambda number: None, **options):
    """Returns what the command said, and how many questions it asked."""
    with batch_server(refuse=refuse) as (url, bodies):
        flags = ["--server", url, "--concurrency", 1]
        done = run_foveal("describe-image", *args, *flags, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr, len(bodies)


def table(path="t.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [(row["source"], row["text"] or row["error"]) for row in csv.DictReader(file)]


def edit(name, seed):
    """Changes a picture, and keeps its size and its time, as some photo tools do."""
    status = os.stat(name)
    Path(name).write_bytes(encoded(picture(seed), "BMP"))
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_an_edited_picture_is_answered_again_in_every_output():
    describe("photos", *OUTPUTS, "--sidecar")
    edit("photos/b.bmp", 7)
    edit("photos/c.bmp", 8)
    Path("photos/c.txt").write_text("Mine.")
    assert describe("photos", *OUTPUTS, "--sidecar") == ("2 answered, 1 done before.\n", 2)
    texts = ["Answer 1.", "Answer 1.", "Answer 2."]
    assert [row["text"] for row in rows()] == [text for _, text in table()] == texts
    assert Path("photos/b.txt").read_text() == "Answer 1.\n"
    assert Path("photos/c.txt").read_text() == "Mine."


def test_so_is_one_whose_released_row_has_no_digest():
    describe("photos", "-o", "out.jsonl")
    released = [{k: v for k, v in row.items() if k not in ("sha256", "stamp")} for row in rows()]
    Path("out.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in released))
    assert describe("photos", *OUTPUTS)[1] == 0
    assert rows() == released
    edit("photos/b.bmp", 9)
    assert describe("photos", *OUTPUTS)[1] == 1
    assert [text for _, text in table()] == ["Answer 1.", "Answer 1.", "Answer 3."]
    assert len(rows()) == 3


def test_a_sidecar_that_is_older_than_its_picture_is_named():
    assert "note" not in describe("photos", "--sidecar")[0]
    os.utime("photos/b.txt", (0, 0))
    assert "photos/b.bmp changed after the sidecar" in describe("photos", "--sidecar")[0]


def test_so_is_an_edited_one_whose_picture_has_become_a_copy_of_another():
    describe("photos", "-o", "out.jsonl", "--sidecar")
    Path("photos/a.txt").write_text("Mine.")
    os.utime("photos/a.txt", (0, 0))
    shutil.copy("photos/b.bmp", "photos/a.bmp")
    said, num_asked = describe("photos", "-o", "out.jsonl", "--sidecar")
    assert "note: photos/a.bmp changed after the sidecar was written" in said
    assert (num_asked, Path("photos/a.txt").read_text()) == (0, "Mine.")


def test_a_table_replaces_neither_answers_with_a_failure_nor_another_kind_of_file():
    Path("photos/z.png").touch()
    describe("photos", *OUTPUTS)
    before = table(), rows()
    describe("photos/z.png", "--csv", "t.csv")
    assert "is not a table of results" in describe("photos", "--csv", "out.jsonl")[0]
    assert (table(), rows()) == before


def test_a_failure_on_an_edited_picture_loses_nothing_and_shows_nothing_stale():
    describe("photos", *OUTPUTS)
    before = rows()
    edit("photos/b.bmp", 7)
    describe("photos", *OUTPUTS, refuse=lambda _: BAD_IMAGE)
    assert table()[1] == ("photos/b.bmp", "Too wide.")
    edit("photos/b.bmp", 1)
    assert describe("photos", *OUTPUTS)[1] == 0
    assert rows() == before


def test_the_pages_that_a_document_has_lost_go_with_them():
    Path("d.pdf").write_bytes(document([picture(1), picture(2), picture(3)]))
    describe("d.pdf", *OUTPUTS)
    Path("d.pdf").write_bytes(document([picture(4), picture(5)]))
    describe("d.pdf", *OUTPUTS, "--pages", 2)
    assert table() == [("d.pdf", "Answer 1.")]
    assert describe("d.pdf", *OUTPUTS)[1] == 1
    assert [row["page"] for row in rows()] == [2, 1]


def test_the_sidecar_of_a_lost_page_is_kept_and_named():
    Path("s.pdf").write_bytes(document([picture(1), picture(2), picture(3)]))
    describe("s.pdf", "--sidecar")
    Path("s.pdf").write_bytes(document([picture(1), picture(2)]))
    said, _ = describe("s.pdf", "--sidecar", "--pages", 1)
    assert "s.page-3.txt is kept, though s.pdf no longer has that page" in said
    assert "page-2" not in said
    assert Path("s.page-3.txt").exists()


def test_another_working_folder_and_a_moved_copy_ask_nothing():
    describe("photos", *OUTPUTS)
    before = rows(), table()
    assert describe(".", "-o", "../out.jsonl", "--csv", "../t.csv", cwd="photos")[1] == 0
    shutil.copytree(".", "../copy", copy_function=shutil.copy)
    os.chdir("../copy")
    assert describe(Path("photos").resolve(), *OUTPUTS)[1] == 0
    assert (rows(), table()) == before


def test_two_files_of_one_name_are_not_taken_for_each_other():
    Path("a.bmp").write_bytes(encoded(picture(9), "BMP"))
    describe("a.bmp", "-o", "../out.jsonl", cwd="photos")
    assert describe("a.bmp", "-o", "out.jsonl")[1] == 1
    assert [row.get("path") for row in rows()] == ["photos/a.bmp", None]


def test_a_renamed_or_copied_file_keeps_its_answer():
    describe("photos", *OUTPUTS)
    os.rename("photos", "new")
    shutil.copy("new/b.bmp", "new/d.bmp")
    assert describe("new", *OUTPUTS) == ("0 answered, 4 done before.\n", 0)
    numbers = {"a": 1, "b": 2, "c": 3, "d": 2}
    assert table() == [(f"new/{name}.bmp", f"Answer {n}.") for name, n in numbers.items()]


@pytest.mark.parametrize(
    ("refusal", "flags", "words", "num_asked"),
    [
        (BAD_KEY, [], "give its key with --api-key", 1),
        (BAD_MODEL, ["-o", "new.jsonl"], "No such model", 1),
        (BAD_IMAGE, [], "t.csv is unchanged", 3),
    ],
)
def test_a_failed_run_leaves_the_table_and_the_sidecars(refusal, flags, words, num_asked):
    describe("photos", "--csv", "t.csv", "--sidecar")
    before = Path("t.csv").read_bytes()
    flags = [*flags, "--csv", "t.csv", "--sidecar", "--overwrite"]
    said, asked = describe("photos", *flags, refuse=lambda _: refusal)
    assert words in said
    assert asked == num_asked
    assert Path("t.csv").read_bytes() == before
    assert Path("photos/a.txt").read_text() == "Answer 1.\n"


def test_runs_that_get_some_answers_lose_neither_theirs_nor_the_earlier_ones():
    describe("photos", "--csv", "t.csv")
    before = table()
    said, _ = describe("photos", "--csv", "t.csv", refuse=lambda n: n == 2 and BAD_IMAGE)
    describe("photos", "--csv", "t.csv", refuse=lambda n: n == 2 and BAD_KEY)
    assert "This run's are in t.partial.csv" in said
    assert table() == before
    assert [text for _, text in table("t.partial.csv")] == ["Answer 1.", "Too wide.", "Answer 3."]
    assert table("t.partial-2.csv") == before[:1]


def test_a_file_that_always_fails_does_not_hold_the_table_back():
    Path("photos/z.png").touch()
    describe("photos", "--csv", "t.csv")
    os.remove("photos/a.bmp")
    describe("photos", "--csv", "t.csv")
    assert table()[0] == ("photos/b.bmp", "Answer 1.")
