"""foveal convert, with a scripted server that answers by each page's text layer."""

import hashlib
import json
import os
import re
import subprocess
import threading
from pathlib import Path

import pytest

from foveal.cli.client.http import ServedModel
from foveal.cli.convert.documents import render
from foveal.cli.convert.prompts import has_doctags_tokens, is_named_docling
from foveal.cli.convert.sections import Section
from foveal.config.settings import Settings
from tests.cli.mocks import batch_server
from tests.helpers import encoded, picture, text_pdf, wait_until
from tests.servers import FOVEAL, run_foveal, scripted

AT = "<loc_1><loc_1><loc_9><loc_9>"
RICH = (
    f"<doctag><section_header_level_1>{AT}Costs</section_header_level_1>"
    f"<unordered_list><list_item>{AT}tea</list_item></unordered_list>"
    f"<otsl>{AT}<ched>Item<ched>Price<nl><fcel>Tea<fcel>2<nl></otsl>"
    f"<formula>{AT}x^2</formula></doctag>"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.pdf").write_bytes(text_pdf("one", "two", "three"))


def unmarked(markdown):
    """Without the comments that say where each page begins."""
    return re.sub(r"<!-- \{.*\} -->\n\n", "", markdown)


def text_of(path):
    return unmarked(path.read_text())


def layer(body):
    return body.get("prediction", {}).get("content", "a scan")


def copy(body):
    return f"<doctag><text>{AT}{layer(body)}</text></doctag>", "stop"


def convert(answer, *args, model="some/docling"):
    with scripted(answer, model) as (url, bodies):
        done = run_foveal("convert", *args, "--server", url, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done, bodies


def test_the_structure_survives_in_each_form():
    markdown, html, data = (
        "".join(render([Section(RICH), Section("", "[Lost.]")], form, "a"))
        for form in ("markdown", "html", "json")
    )
    assert " ".join(markdown.split()) == (
        "## Costs - tea | Item | Price | |--------|---------| | Tea | 2 | $$x^2$$ > **[Lost.]**"
    )
    assert all(part in html for part in ("<h2>Costs</h2>", "<td>Tea</td>", "<math", "[Lost.]"))
    assert html.count("<body>") == html.count("</body>") == 1
    assert [text["text"] for text in json.loads(data)["texts"]] == [
        "Costs",
        "tea",
        "x^2",
        "[Lost.]",
    ]


@pytest.mark.parametrize(
    "text",
    [
        f"<doctag><text>{AT}Kept",
        f"<doctag><unordered_list><list_item>{AT}Kept",
        f"<doctag><otsl>{AT}<fcel>Kept<nl><fcel>",
        "```markdown\nKept\n```",
    ],
)
def test_a_cut_or_fenced_page_keeps_its_words_without_markup(text):
    markdown = "".join(render([Section(text)], "markdown", "a"))
    assert "".join(filter(str.isalpha, markdown)) == "Kept"


def test_pages_come_in_order_and_nothing_is_left_behind():
    done, _ = convert(copy, "a.pdf", "-o", "a.md", "--pages", "1,3")
    assert (done.returncode, done.stderr) == (0, "2 pages converted.\n")
    assert text_of(Path("a.md")) == "one\n\nthree\n"
    assert sorted(path.name for path in Path().iterdir()) == ["a.md", "a.pdf"]


def test_a_folder_gives_a_file_for_each_and_a_bad_one_fails_alone():
    Path("in/deep").mkdir(parents=True)
    files = {"a.pdf": text_pdf("one"), "a.png": encoded(picture()), "bad.pdf": b"%PDF-1.7"}
    for name, data in (files | {"deep/b.pdf": text_pdf("two")}).items():
        Path("in", name).write_bytes(data)
    done, _ = convert(copy, "in", "-o", "out")
    texts = {str(path): text_of(path) for path in Path("out").rglob("*.md")}
    assert texts == {"out/a.pdf.md": "one\n", "out/a.png.md": "a scan\n", "out/deep/b.md": "two\n"}
    assert done.returncode == 1
    assert "in/bad.pdf: the PDF is truncated" in done.stderr
    assert convert(copy, "in", "-o", "out")[1] == []


def test_a_bad_page_is_tried_in_another_way_and_then_marked():
    def answer(body):
        is_first = "repetition_penalty" not in body
        if layer(body) == "two" or (layer(body) == "one" and is_first):
            return f"<doctag><text>{AT}half", "repetition" if is_first else "length"
        return copy(body)

    done, bodies = convert(answer, "a.pdf", "-o", "a.md")
    assert sorted(map(layer, bodies)) == ["one", "one", "three", "two", "two"]
    one, half, mark, three = text_of(Path("a.md")).split("\n\n")
    assert (done.returncode, one, half, three) == (1, "one", "half", "three\n")
    assert "a.pdf, page 2: its text was cut off" in mark
    done, bodies = convert(copy, "a.pdf", "-o", "a.md")
    assert (done.returncode, list(map(layer, bodies))) == (0, ["two"])
    assert text_of(Path("a.md")) == "one\n\ntwo\n\nthree\n"


def test_a_killed_run_does_no_page_again():
    is_over = threading.Event()

    def stall(body):
        is_over.wait(0 if layer(body) == "one" else 60)
        return copy(body)

    with scripted(stall, "some/docling") as (url, bodies):
        flags = ["-o", "a.md", "--server", url, "--concurrency", "1"]
        with subprocess.Popen([*FOVEAL, "convert", "a.pdf", *flags]) as process:
            wait_until(lambda: len(bodies) == 2)
            process.kill()
        is_over.set()
    done, bodies = convert(copy, "a.pdf", "-o", "a.md")
    assert sorted(map(layer, bodies)) == ["three", "two"]
    assert done.stderr == "2 pages converted, 1 done before.\n"


def test_a_model_that_writes_markdown_is_asked_for_that():
    done, bodies = convert(lambda body: (f"# {layer(body)}", "stop"), "a.pdf", model="other")
    assert unmarked(done.stdout) == "# one\n\n# two\n\n# three\n"
    assert "Markdown" in bodies[0]["messages"][0]["content"][1]["text"]
    done, bodies = convert(copy, "a.pdf", "-o", "a.html", model="other")
    assert (done.returncode, bodies) == (1, [])
    assert "HTML is made from DocTags" in done.stderr


@pytest.mark.parametrize(("root", "flags"), [("ibm/Docling", []), (None, ["-p", "To docling."])])
def test_a_served_name_may_hide_a_model_that_writes_doctags(root, flags):
    with batch_server("default", root=root) as (url, bodies):
        done = run_foveal("convert", "a.pdf", "--to", "html", *flags, "--server", url)
    assert done.returncode == 0, done.stderr
    assert "docling" in bodies[0]["messages"][0]["content"][1]["text"]
    assert bodies[0]["skip_special_tokens"] is False


@pytest.mark.parametrize(
    ("checkpoint", "is_docling"),
    [
        ("/data/docling-eval/qwen", False),
        ("/data/docling/models--Qwen--Qwen3-VL/snapshots/1f2e", False),
        ("/data/granite-docling/", True),
        ("/hub/models--ibm-granite--granite-docling-258M/snapshots/1f2e", True),
    ],
)
def test_the_folders_above_a_model_say_nothing_of_it(checkpoint, is_docling):
    assert is_named_docling(ServedModel("default", checkpoint)) == is_docling


@pytest.mark.parametrize("token", ["<doctag>", "<image>"])
def test_a_checkpoint_of_any_name_is_known_by_its_tokenizer(tmp_path, token):
    Path("config.json").write_text("{}")
    Path("tokenizer.json").write_text(json.dumps({"added_tokens": [{"content": token}]}))
    assert has_doctags_tokens(Settings(model=str(tmp_path))) == (token == "<doctag>")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-o", "a.pdf"], "has to end in .md"),
        (["-o", "a.md", "--to", "html"], "has to end in .html"),
        (["-o", "no/a.md"], "its folder does not exist"),
    ],
)
def test_a_wrong_output_is_refused_before_any_work(flags, words):
    done, bodies = convert(copy, "a.pdf", *flags)
    assert (done.returncode, bodies) == (1, [])
    assert words in done.stderr


def fail(body):
    return "", "length"


def fail_on_two(body):
    return fail(body) if layer(body) == "two" else copy(body)


def outputs(folder="."):
    """The visible files of a folder that are not inputs, with their texts."""
    paths = [path for path in Path(folder).glob("[!.]*") if path.suffix != ".pdf"]
    return {path.name: text_of(path) for path in paths}


def test_failed_pages_do_not_replace_a_good_output():
    Path("a.md").write_text("good")
    done, _ = convert(fail, "a.pdf", "-o", "a.md")
    assert (done.returncode, outputs()) == (1, {"a.md": "good"})
    assert "a.md: kept as it was" in done.stderr

    done, _ = convert(fail_on_two, "a.pdf", "-o", "a.md")
    assert (done.returncode, outputs()["a.md"]) == (1, "good")
    assert "What was converted is in a.md.new" in done.stderr
    one, mark, three = outputs()["a.md.new"].split("\n\n")
    assert (one, three) == ("one", "three\n")
    assert "a.pdf, page 2" in mark

    convert(fail, "a.pdf", "-o", "a.md", model="mistyped/docling")  # which must keep the cache
    done, bodies = convert(copy, "a.pdf", "-o", "a.md")
    assert (done.returncode, list(map(layer, bodies))) == (0, ["two"])
    assert outputs() == {"a.md": "one\n\ntwo\n\nthree\n"}


def test_a_rerun_into_a_folder_keeps_corrections_and_follows_changed_inputs():
    for name in "bc":
        Path(f"{name}.pdf").write_bytes(text_pdf(name))
    convert(copy, "a.pdf", "b.pdf", "c.pdf", "-o", "out")
    Path("out/a.md").write_text("a, corrected")
    Path("out/b.md").write_text("b, corrected")
    for name in "bc":
        Path(f"{name}.pdf").write_bytes(text_pdf(f"new {name}"))
    done, _ = convert(copy, "a.pdf", "b.pdf", "c.pdf", "-o", "out")
    assert done.returncode == 0
    assert "is in out/b.md.old" in done.stderr
    assert outputs("out") == {
        "a.md": "a, corrected",
        "b.md": "new b\n",
        "b.md.old": "b, corrected",
        "c.md": "new c\n",
    }


def test_an_output_that_gets_another_name_is_not_left_in_silence():
    Path("b.png").write_bytes(encoded(picture(1)))
    convert(copy, "b.png", "-o", "out")
    Path("out/b.md").write_text("corrected")
    Path("b.jpg").write_bytes(encoded(picture(2), "JPEG"))
    done, _ = convert(copy, "b.png", "b.jpg", "-o", "out")
    assert done.stderr.startswith("note: out/b.md is kept")
    assert "writes out/b.png.md and out/b.jpg.md." in done.stderr
    assert outputs("out") == {"b.md": "corrected", "b.png.md": "a scan\n", "b.jpg.md": "a scan\n"}


def test_a_cache_without_records_resumes_whole_and_its_outputs_are_kept():
    """The first release stored pages alone."""
    digest = hashlib.sha256(Path("a.pdf").read_bytes()).digest()
    asked = "some/docling", "Convert this page to docling.", None
    Path("out").mkdir()
    with Path("out/.pages.jsonl").open("w") as cache:
        for page in (1, 2, 3):
            key = hashlib.sha256(ascii((digest, page, asked)).encode()).hexdigest()[:32]
            text = f"<doctag><text>{AT}stored</text></doctag>"
            print(json.dumps({"key": key, "text": text, "fault": None}), file=cache)
    Path("out/a.md").write_text("corrected")
    os.utime("out/a.md", (0, 0))
    done, bodies = convert(copy, "a.pdf", "-o", "out")
    assert (done.returncode, bodies) == (0, [])
    assert outputs("out") == {"a.md": "corrected", "a.md.new": "stored\n\nstored\n\nstored\n"}
    assert "The new conversion is in out/a.md.new" in done.stderr


def test_a_folders_videos_are_left_out_and_counted():
    Path("clip.mp4").write_bytes(b"")
    done, _ = convert(copy, ".", "-o", "a.md")
    assert done.returncode == 0
    assert done.stderr == "1 skipped: 1 video (clip.mp4).\n3 pages converted.\n"
