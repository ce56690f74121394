"""What convert gives a retrieval pipeline: citations, chunks, figures and a report."""

import csv
import io
import json
import os
import pty
import re
import subprocess
from pathlib import Path

import pypdf
import pytest
from PIL import Image

from foveal.cli.convert.citations import cite
from foveal.cli.convert.documents import render
from foveal.cli.convert.sections import Figure, LinkedImage, Section
from foveal.mm.boxes import Box
from foveal.mm.pdf_text import TextLine
from tests.cli.convert.test_convert import AT, convert, copy, layer
from tests.cli.convert.test_convert_text import GITHUB, Shown, tag
from tests.cli.convert.test_coverage import LINES
from tests.cli.mocks import answer, as_reply
from tests.helpers import HELVETICA, pdf_of, pdf_stream, text_pdf
from tests.servers import FOVEAL, run_foveal, scripted, site

TABLE = f"<otsl>{AT}<ched>Item<ched>Price<nl><fcel>Tea<fcel>2<nl><fcel>Jam<fcel>3<nl></otsl>"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_pdf(name, *pages):
    """Each page is its height and what is drawn on it. It is 500 points wide."""
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>"]
    objects += [f"<< /Type /Pages /Count {len(pages)} /Kids [{kids}] >>"]
    for height, content in pages:
        entries = f"/MediaBox [0 0 500 {height}] /Contents {len(objects) + 2} 0 R {HELVETICA}"
        objects += [f"<< /Type /Page /Parent 2 0 R {entries} >>", pdf_stream(content)]
    Path(name).write_bytes(pdf_of(*objects))


def lines_at(top, lines):
    return f"BT /F 12 Tf 14 TL 20 {top} Td " + " ".join(f"({line}) '" for line in lines) + " ET"


def read_lines(text):
    return list(map(json.loads, text.splitlines()))


def chunks_of(*sections):
    return read_lines("".join(render(sections, "chunks", "a")))


def test_a_poor_page_is_tried_again_marked_completed_and_reported():
    write_pdf("=a.pdf", (700, lines_at(650, LINES)), (700, lines_at(650, LINES[::-1])))

    def skip_lines(body):
        is_first_page = layer(body).startswith(LINES[0])
        kept = LINES[1:] if is_first_page else LINES[: 2 if "repetition_penalty" in body else 3]
        at = "<loc_20><loc_55><loc_400><loc_100>"
        return f"<doctag>{tag('text', ' '.join(kept), at)}</doctag>", "stop"

    done, bodies = convert(skip_lines, "=a.pdf", "gone.pdf", "-o", "a.md", "--report", "a.csv")
    assert (done.returncode, len(bodies)) == (1, 3)
    _, first, second, _ = re.split("<!--.*-->", Path("a.md").read_text())
    assert first.split("\n\n")[1] == "Harbour Supplies"
    assert all(second.count(line) == 1 for line in LINES)
    assert re.search(r"Not converted in full: =a.pdf, page 2: the model read 4\d% of", second)
    rows = list(csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["source"], row["page"], row["status"], row["lines_added"]) for row in rows] == [
        ("'=a.pdf", "1", "converted", "1"),
        ("'=a.pdf", "2", "poor", "3"),
        ("gone.pdf", "", "failed", "0"),
    ]
    assert 0.9 < float(rows[0]["coverage"]) < 1


def test_a_page_that_fails_has_its_layer_and_costs_no_poor_one_its_text():
    write_pdf("a.pdf", (700, lines_at(650, LINES)))
    page = f"<doctag>{tag('text', 'Only the model saw this.')}</doctag>"
    replies = [
        lambda body: answer(body, page),
        lambda _: as_reply(400, {"error": {"message": "No"}}),
    ]

    def respond(handler):
        if handler.command == "GET":
            return as_reply(200, {"data": [{"id": "docling"}]})
        return replies[0](json.loads(handler.body))

    with site(respond) as url:
        while replies:
            assert run_foveal("convert", "a.pdf", "-o", "out", "--server", url).returncode == 1
            del replies[0]
    assert "Only the model saw this." in Path("out/a.md").read_text()
    assert LINES[3] in Path("out/a.md.new").read_text()


def test_a_mark_is_no_chunk_but_is_on_each_of_its_page():
    (chunk,) = chunks_of(Section(f"<doctag>{tag('text', 'Half')}", "[Cut.]", "a", 1))
    assert (chunk["text"], chunk["error"]) == ("Half", "[Cut.]")


def test_a_links_secrets_are_not_cited():
    link = "https://bob:hunter2@example.org/a.pdf?id=3&X-Amz-Signature=f00&token=b4r#page=2"
    assert cite(link) == "https://example.org/a.pdf?id=3&X-Amz-Signature=...&token=...#page=2"


@pytest.mark.parametrize(
    "name",
    [
        "pwd",
        "jwt",
        "apiKeyId",
        "access_token",
        "rlkey",
        "SIG",
        "sign",
        "passphrase",
        "authorization",
    ],
)
def test_a_secret_is_told_by_its_name_but_an_author_is_none(name):
    link = f"https://example.org/a?author=roe&design=4&keyword=tax&passage=2&{name}="
    assert cite(f"{link}f00") == f"{link}..."


def test_links_that_are_cited_alike_share_no_headings():
    first = Section(f"<doctag>{tag('title', 'Lease')}{tag('text', 'x')}", None, "a", 1, digest="1")
    second = Section(f"<doctag>{tag('text', 'y')}", None, "a", 1, digest="2")
    assert [chunk["headings"] for chunk in chunks_of(first, second)] == [["Lease"], []]


@pytest.mark.parametrize(
    ("added", "order"),
    [("Right\ncolumn", "Title One Two Right column End"), ("9.50", "Title One 9.50 Two End")],
)
def test_what_is_added_on_the_right_follows_what_is_to_its_left(added, order):
    boxes = {"Title": (10, 490), "One": (100, 240), "Two": (200, 240), "End": (400, 490)}
    page = "".join(
        tag("text", text, f"<loc_10><loc_{top}><loc_{right}><loc_{top + 20}>")
        for text, (top, right) in boxes.items()
    )
    section = Section(f"<doctag>{page}", added=(TextLine(added, Box(0.55, 0.2, 0.9, 0.25)),))
    assert "".join(render([section], "markdown", "a")).split() == order.split()


def test_an_added_letterhead_comes_before_a_date_that_is_lower_in_another_column():
    page = f"<doctag>{tag('text', 'Date', '<loc_400><loc_60><loc_490><loc_70>')}"
    section = Section(page, added=(TextLine("Letterhead", Box(0.1, 0.02, 0.4, 0.06)),))
    assert "".join(render([section], "markdown", "a")).split() == ["Letterhead", "Date"]


@pytest.mark.parametrize(
    ("answer", "markdown"),
    [
        ("A\n```", "A"),
        ("A", "A"),
        ("A\n```\n\nA note", "A\n\nA note"),
        ("A\n```\nRun:\n```sh\nmake\n```", "A\nRun:\n```sh\nmake\n```"),
        ("A\n```\nmake\n```\n```", "A\n```\nmake\n```"),
    ],
)
def test_a_fence_around_a_models_markdown_is_taken_off(answer, markdown):
    assert "".join(render([Section(f"```markdown\n{answer}")], "markdown", "a")) == f"{markdown}\n"


def test_an_open_fence_does_not_take_in_the_next_page():
    sections = [Section("```python\nx = 1", None, "a", 1), Section("Next", None, "a", 2)]
    assert Shown(GITHUB.render("".join(render(sections, "markdown", "a")))).texts == [
        "x = 1",
        "Next",
    ]


def test_json_has_a_long_page_once():
    page = f"<doctag>{tag('text', 'x')}"
    parts = [Section(page, None, "a", 1, Box(0, top, 1, top + 0.5)) for top in (0, 0.5)]
    data = json.loads("".join(render([*parts, Section(page, None, "a", 2)], "json", "a")))
    places = [text["prov"][0] for text in data["texts"]]
    assert [(at["page_no"], round(at["bbox"]["t"], 1)) for at in places] == [
        (1, 0),
        (1, 0.5),
        (2, 0),
    ]


@pytest.mark.parametrize(
    ("places", "numbers"),
    [
        ([("a", 3), ("a", 7)], [3, 7]),
        ([("a", 1), ("a", 2), ("gone", None), ("b", 1)], [1, 2, 3, 4]),
    ],
)
def test_json_has_a_files_own_page_numbers_and_each_only_once(places, numbers):
    sections = [Section(f"<doctag>{tag('text', 'x')}", None, *place) for place in places]
    data = json.loads("".join(render(sections, "json", "a")))
    assert [text["prov"][0]["page_no"] for text in data["texts"]] == numbers
    assert list(data["pages"]) == list(map(str, numbers))


def test_two_sources_that_are_cited_alike_stay_two_pages():
    sections = [Section(f"<doctag>{tag('text', text)}", None, "data:", 1) for text in "xy"]
    assert "".join(render(sections, "markdown", "a")).count('"source": "data:"') == 2
    assert len(json.loads("".join(render(sections, "json", "a")))["pages"]) == 2


def test_a_long_pages_parts_keep_its_number_and_their_places():
    long_page = f"{lines_at(1990, ['top'])} {lines_at(1000, ['middle'])} {lines_at(50, ['end'])}"
    write_pdf("a.pdf", (700, ""), (2000, long_page), (700, lines_at(600, ["last"])))
    done, _ = convert(copy, "a.pdf", "--pages", "2-", "--to", "chunks")
    chunks = read_lines(done.stdout)
    assert [(chunk["source"], chunk["page"], chunk["text"]) for chunk in chunks] == [
        ("a.pdf", 2, "top"),
        ("a.pdf", 2, "middle"),
        ("a.pdf", 2, "end"),
        ("a.pdf", 3, "last"),
    ]
    assert [chunk["box"][1] for chunk in chunks] == pytest.approx([0, 0.33, 0.66, 0], abs=0.01)


@pytest.mark.parametrize("form", ["markdown", "html"])
def test_each_page_is_marked_once_and_no_name_shows(form):
    name = 'a --> <script>"b"\n--.pdf'
    halves = [(name, 1, Box(bottom=0.5)), (name, 1, Box(top=0.5))]
    places = [*halves, (name, 2), ("c.png", 1)]
    sections = [Section(f"<doctag>{tag('text', 'x')}", None, *place) for place in places]
    output = "".join(render(sections, form, "a"))
    marks = [json.loads(mark) for mark in re.findall("<!-- (.*?) -->", output)]
    assert [(mark["source"], mark["page"]) for mark in marks] == [(name, 1), *places[2:]]
    html = GITHUB.render(output) if form == "markdown" else output.partition("<body>")[2]
    assert Shown(html).texts == ["x"] * 4


def test_chunks_have_the_headings_above_them_and_whole_tables():
    pages = [
        tag("title", "Menu") + tag("section_header_level_1", "Cover"),
        tag("section_header_level_1", "Drinks") + tag("text", "Hot."),
        TABLE + tag("section_header_level_1", "Food") + tag("text", "Cold."),
    ]
    sections = [Section(f"<doctag>{page}", None, "a", n) for n, page in enumerate(pages, 1)]
    chunks = chunks_of(*sections, Section(f"<doctag>{tag('text', 'Other.')}", None, "b", 1))
    assert [(c["source"], c["page"], c["headings"], c["text"]) for c in chunks] == [
        ("a", 1, ["Menu"], "Cover"),
        ("a", 2, ["Menu", "Drinks"], "Hot."),
        ("a", 3, ["Menu", "Drinks"], "| Item | Price |\n| - | - |\n| Tea | 2 |\n| Jam | 3 |"),
        ("a", 3, ["Menu", "Food"], "Cold."),
        ("b", 1, [], "Other."),
    ]
    assert chunks[1]["box"] == [0.002, 0.002, 0.018, 0.018]


@pytest.mark.parametrize("form", ["markdown", "html", "json", "chunks"])
def test_a_figures_link_and_description_are_in_every_form_and_stay_text(form):
    page = f"<doctag><picture>{AT}<other>{tag('caption', 'Fig. 1')}</picture>{tag('text', 'After')}"
    figure = Figure(LinkedImage("figures/a-1.png", (40, 30)), "A <img src=x> dial")
    output = "".join(render([Section(page, None, "a", 1, figures=(figure,))], form, "a"))
    assert all(part in output for part in ("figures/a-1.png", "Fig. 1", "dial"))
    assert "Other" not in output
    if form in ("markdown", "html"):
        assert output.index("a-1.png") < output.index("dial") < output.index("After")
        assert "<img src=x>" not in output


def test_figures_are_cut_out_linked_and_described_once():
    Path("in").mkdir()
    write_pdf("in/a.pdf", (500, "1 0 0 rg 100 300 200 100 re f"))
    models = []

    def respond(handler):
        if handler.command == "GET":
            return as_reply(200, {"data": [{"id": "docling"}, {"id": "seer"}]})
        body = json.loads(handler.body)
        models.append(body["model"])
        page = "<doctag><picture><loc_101><loc_101><loc_299><loc_199></picture></doctag>"
        return answer(body, page if body["model"] == "docling" else "A red box.")

    flags = ["-o", "out", "--figures", "in/my figures", "--describe-figures", "--report", "r.jsonl"]
    with site(respond) as url:
        for _ in range(2):  # the second finds the figure among its inputs
            done = run_foveal("convert", "in", *flags, "--server", url, text=True)
            assert done.returncode == 0, done.stderr
        done = run_foveal("convert", "in", *flags, "--to", "json", "--server", url, text=True)
    assert models == ["docling", "seer"]
    (picture,) = json.loads(Path("out/a.json").read_text())["pictures"]
    (path,) = Path("in/my figures").iterdir()
    with Image.open(path) as figure:
        assert [colour for _, colour in figure.getcolors()] == [(255, 0, 0)]
        assert figure.width / figure.height == pytest.approx(2, abs=0.05)
        assert picture["image"]["size"] == {"width": figure.width, "height": figure.height}
    html = GITHUB.render(Path("out/a.md").read_text())
    assert f'<img src="../in/my%20figures/{path.name}"' in html
    assert Shown(html).texts == ["Description: A red box."]
    assert [row["tokens"] for row in read_lines(Path("r.jsonl").read_text())] == [2]


def test_a_password_comes_from_a_variable_or_a_prompt():
    for name in ("a", "b", "c"):
        writer = pypdf.PdfWriter(clone_from=io.BytesIO(text_pdf(name)))
        writer.encrypt("sésame" if name == "a" else "other", algorithm="AES-256")
        writer.write(f"{name}.pdf")
    controller, terminal = pty.openpty()
    with scripted(copy, "docling") as (url, bodies):
        command = [*FOVEAL, "convert", ".", "-o", "all.md", "--server", url]
        env = os.environ | {"FOVEAL_PDF_PASSWORD": "sésame"}
        options = {"stdin": terminal, "stderr": subprocess.PIPE, "start_new_session": True}
        with subprocess.Popen(command, env=env, **options) as process:
            for password in (b"wrong\n", b"other\n"):
                said = b""
                while not said.endswith(b"skips it): "):
                    said += process.stderr.read(1) or pytest.fail(said.decode())
                assert b"Password for b.pdf" in said
                assert (b"is wrong" in said) == (password == b"other\n")
                os.write(controller, password)
                assert process.stderr.read(1) == b"\n"
            assert process.stderr.read() == b"3 pages converted.\n"
    os.close(controller)
    os.close(terminal)
    assert sorted(map(layer, bodies)) == ["a", "b", "c"]
