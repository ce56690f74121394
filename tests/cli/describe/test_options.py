"""What describe-image asks, and its tables and second tries, with a scripted server."""

import csv
import json
from pathlib import Path

import pytest

from foveal.cli.batch.question import DESCRIPTION_SAMPLING
from foveal.config.settings import DESCRIPTION_PROMPT
from tests.cli.describe.test_batch import rows
from tests.helpers import document, encoded, picture
from tests.servers import run_foveal, scripted


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("=é.png").write_bytes(encoded(picture()))
    Path("b.pdf").write_bytes(document([picture(1), picture(2)]))


def describe(*args, text="A cat.", reason="stop"):
    with scripted(lambda _: (text, reason)) as (url, bodies):
        done = run_foveal("describe-image", *args, "--server", url, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done, bodies


def table():
    assert Path("t.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with open("t.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_only_the_default_prompt_has_the_guard_against_loops():
    _, (default,) = describe("=é.png")
    _, (custom,) = describe("=é.png", "-p", "Read it.")
    assert default["messages"][0]["content"][1]["text"] == DESCRIPTION_PROMPT
    assert DESCRIPTION_SAMPLING.items() <= default.items()
    assert not DESCRIPTION_SAMPLING.keys() & custom.keys()


def test_one_question_about_several_pictures_has_every_option():
    Path("p.txt").write_text("What changed?\r\n", "utf-8-sig")
    flags = ["--prompt-file", "p.txt", "--system", "Be brief.", "--top-k", 3, "--stop", "."]
    done, (body,) = describe(".", "--together", "--temperature", 0.5, *flags)
    system, user = body["messages"]
    assert [part.get("text") for part in user["content"]] == [None, None, None, "What changed?"]
    assert (system["content"], done.stdout) == ("Be brief.", "A cat.\n")
    assert (body["temperature"], body["top_k"], body["stop"]) == (0.5, 3, ["."])


def test_too_many_pages_are_refused_before_the_model_loads():
    Path("c.pdf").write_bytes(document([picture(3), picture(4)]))
    flags = ["b.pdf", "c.pdf", "--together", "--model", "no-model", "--limit-mm-per-prompt", 3]
    done = run_foveal("describe-image", *flags, env={"HF_HUB_OFFLINE": "1"}, text=True)
    assert "c.pdf: with it there are 4 pages; the limit is 3" in done.stderr


def test_an_unknown_flag_shows_the_commands_own_usage():
    done, _ = describe(".", "--warp-drive")
    assert done.stderr.startswith("usage: foveal describe-image")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--top-p", 2], "--top-p"),
        (["--retry-cut"], "add --output"),
        (["--together", "--csv", "t.csv"], "--together prints one answer"),
        (["--csv", "t.csv", "-o", "t.csv"], "a file of its own"),
        (["--csv", "no/t.csv"], "its folder does not exist"),
        (["--prompt-file", "=é.png"], "not UTF-8"),
    ],
)
def test_options_that_cannot_work_are_refused_before_any_question(flags, words):
    done, bodies = describe(".", *flags)
    assert (done.returncode, bodies) == (1, [])
    assert words in done.stderr


def test_the_table_has_a_column_for_each_field_and_runs_no_formula():
    fields = {"sum": -1.5, "note": ' =1+1,"x"\ny', "shop": {"name": "@a"}, "source": ["é"]}
    Path("s.json").write_text(json.dumps({"properties": {name: {} for name in ["no", *fields]}}))
    flags = ["--schema", "s.json", "-o", "out.jsonl", "--csv", "t.csv"]
    describe("b.pdf", *flags, text=json.dumps(fields))
    describe("=é.png", "b.pdf", "gone.png", *flags, text=json.dumps(fields))
    header, *answered, failed = table()
    assert " ".join(header) == "source page no sum note shop.name answer.source finish_reason error"
    cells = ["", "-1.5", '\' =1+1,"x"\ny', "'@a", '["é"]', "stop", ""]
    assert answered == [["'=é.png", "", *cells], ["b.pdf", "1", *cells], ["b.pdf", "2", *cells]]
    assert "cannot be read" in failed[-1]


def test_an_output_named_like_a_table_is_still_json_lines():
    done, _ = describe("=é.png", "-o", "t.csv")
    assert rows("t.csv")[0]["text"] == "A cat."
    assert "use --csv" in done.stderr


def test_cut_answers_are_replaced_and_a_failed_try_loses_none():
    flags = ["-o", "out.jsonl", "--sidecar", "--csv", "t.csv"]
    describe("=é.png", *flags)
    describe(".", *flags, text="A c", reason="length")
    before = rows()
    describe(".", *flags, "--retry-cut", reason=None)
    assert rows() == before
    _, bodies = describe(".", *flags, "--retry-cut", text="A cow.")
    assert [body["max_tokens"] for body in bodies] == [1024, 1024]
    texts = ["A cat.", "A cow.", "A cow."]
    assert [row["text"] for row in rows()] == [row[2] for row in table()[1:]] == texts
    assert Path("b.page-1.txt").read_text() == "A cow.\n"

    # A kill leaves each new line after the old one.
    Path("out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in before + rows()[1:]))
    assert describe(".", *flags)[1] == []
    assert [row["text"] for row in rows()] == texts
