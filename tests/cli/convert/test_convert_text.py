"""convert keeps every word that the model wrote, as a reader of each form sees it."""

import json
import re
from collections import Counter
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from foveal.cli.convert import builder, documents
from foveal.cli.convert.documents import render
from foveal.cli.convert.sections import Section
from foveal.cli.convert.words import find_missing

AT = "<loc_1><loc_1><loc_9><loc_9>"
FORMS = ("markdown", "html", "json")
GITHUB = MarkdownIt("js-default", {"html": True})


class Shown(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts = []
        self.feed(html)
        self.close()

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())


def tag(name, text, at=AT):
    return f"<{name}>{at}{text}</{name}>"


def written(form, *pages, mark=None):
    return "".join(render([Section(f"<doctag>{page}", mark) for page in pages], form, "a"))


def shown(form, *pages, mark=None):
    """The texts that a reader sees."""
    output = written(form, *pages, mark=mark)
    if form == "markdown":
        return Shown(GITHUB.render(output)).texts
    if form == "html":
        return Shown(output.partition("<body>")[2]).texts
    if form == "chunks":
        chunks = list(map(json.loads, output.splitlines()))
        headings = {heading for chunk in chunks for heading in chunk["headings"]}
        return list(headings.union(chunk["text"] for chunk in chunks))
    data = json.loads(output)
    tables = [table["data"] for table in data["tables"]]
    metas = [picture.get("meta", {}) for picture in data["pictures"]]
    tables += [meta["tabular_chart"]["chart_data"] for meta in metas if "tabular_chart" in meta]
    items = data["texts"] + [cell for table in tables for cell in table["table_cells"]]
    items += [cell for region in data["key_value_items"] for cell in region["graph"]["cells"]]
    return [item["text"] for item in items if item["text"]]


TEXTS = [
    "Stop if dose<limit and call at once",
    "<0.5 or >2",
    "write to <ann@example.org> or <https://example.org>",
    "a <table> in a <form> has a <title>Name</title>, <code>x</code> and <b>",
    "the <text> tag, and <!-- this -->",
    "<script>alert(1)</script>",
    "&lt; is how HTML says < &amp; so on",
    "a|b",
    r"5*3*2 and __init__ in \\host\_share, `quoted` and ~~old~~",
    "f[i](x) and ![a](b)",
    "[1]: Smith",
    "# of items #",
    "- 5",
    "---",
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "layout",
    [
        tag("text", "{}"),
        tag("paragraph", "{}"),
        tag("section_header_level_1", "{}"),
        tag("page_footer", "{}"),
        tag("code", "<_C++_>{}"),
        tag("unordered_list", tag("list_item", "{}"), at=""),
        tag("otsl", "<fcel>{}<nl>"),
        tag("picture", tag("caption", "{}")),
        tag("key_value_region", tag("key_0", "{}")),
    ],
)
def test_text_is_shown_just_as_it_was_written(layout, form):
    assert shown(form, *map(layout.format, TEXTS)) == TEXTS


def test_ordinary_text_gets_no_escapes():
    text = "1. See [9], (a) #3, 2 * 3 and C:\\Users, at -5 or ~7%!"
    assert written("markdown", tag("text", text)) == f"{text}\n"


def test_a_renderer_cannot_renumber_paragraphs():
    assert shown("markdown", tag("text", "5. Rent") + tag("text", "9. Tax")) == [
        "5. Rent",
        "9. Tax",
    ]


def test_a_formula_is_code_only_where_mathematics_would_hide_some_of_it():
    assert written("markdown", tag("formula", "a<b")) == "$$a<b$$\n"
    assert shown("markdown", tag("formula", "a<b and c>d")) == ["a<b and c>d"]
    assert "<code>5% of x</code>" in written("html", tag("formula", "5% of x"))


def test_cells_keep_their_columns():
    cells = "<fcel>Lead<fcel><0.5<fcel>10<nl><fcel><fcel>>2<nl><fcel>Zinc<lcel><ecel>3"
    rows = re.findall("<tr>(.*?)</tr>", written("html", tag("otsl", cells)))
    assert rows == [
        "<td>Lead</td><td>&lt;0.5</td><td>10</td>",
        "<td></td><td>&gt;2</td><td></td>",
        '<td colspan="2">Zinc</td><td>3</td>',
    ]


@pytest.mark.parametrize("is_inside_item", [False, True])
def test_a_list_goes_on_after_a_nested_one(is_inside_item):
    nested = tag("ordered_list", tag("list_item", "inner"), at="")
    first = tag("list_item", f"one{nested}") if is_inside_item else tag("list_item", "one") + nested
    page = tag("ordered_list", first + tag("list_item", "two"), at="")
    assert written("markdown", page) == "1. one\n    1. inner\n2. two\n"


def test_a_list_with_its_own_numbers_gets_no_others():
    items = tag("list_item", "7. seven") + tag("list_item", "9. nine")
    assert re.findall(r"\d", written("markdown", tag("ordered_list", items, at=""))) == ["7", "9"]


def test_a_checkbox_keeps_its_state():
    page = tag("checkbox_selected", "Penicillin") + tag("checkbox_unselected", "Latex")
    assert shown("html", page) == ["☑ Penicillin", "☐ Latex"]
    assert written("markdown", page) == "- [x] Penicillin\n\n- [ ] Latex\n"


def test_a_value_stands_beside_its_key():
    fields = tag("key_0", "Name:<link_2>") + tag("key_1", "Age") + tag("value_2", "Ann")
    page = tag("key_value_region", fields)
    assert shown("markdown", page) == shown("html", page) == ["Name: Ann", "Age"]
    (region,) = json.loads(written("json", page))["key_value_items"]
    (link,) = region["graph"]["links"]
    assert (link["source_cell_id"], link["target_cell_id"]) == (0, 2)


@pytest.mark.parametrize("form", ["markdown", "html"])
@pytest.mark.parametrize(
    ("footers", "kept"),
    [
        (["Shop", "Shop"], ["Shop"]),
        (["1", "2", "3"], []),
        (["i", "ii", "1", "2", "3"], ["1"]),
        (["Page 7 of 9", "- 8 -", "3/9", "Seite 10", "p. 5"], []),
        (["101", "102", "103"], ["101"]),
        (["Patient: Ann", "Patient: Bob", "Patient: Ann"], None),
        (["Main Str. 12/3", "Main Str. 14/5"], None),
        (["Smith, p. 12 of 1998", "Smith, p. 77 of 2004"], None),
        (["Str. 12", "Side 7", "P. 250"], None),
        (["Shop, page 1", "Shop, page 2"], ["Shop, page 1"]),
        (["Invoice 1", "Invoice 2"], None),
        (["4711", "4712"], None),
        (["42", "17.50", "03/2026", "P 12"], None),
        (["See page 12", "See page 40"], None),
    ],
)
def test_only_exact_repeats_and_page_numbers_are_dropped(footers, kept, form):
    pages = [tag("page_footer", footer) for footer in footers]
    assert shown(form, *pages) == (footers if kept is None else kept)


def test_a_page_number_is_known_by_the_page_of_its_file():
    section = Section(tag("page_footer", "7") + tag("text", "Tea"), page=7)
    assert "".join(render([section], "markdown", "a")) == "Tea\n"


@pytest.mark.parametrize("form", FORMS)
def test_a_failure_mark_is_shown_as_text(form):
    mark = "[Not converted in full: **<img src=x>[a](b)</text>_c_.pdf: <nl> &amp; `d`.]"
    assert shown(form, "", mark=mark) == [mark]


@pytest.mark.parametrize("form", FORMS)
def test_what_the_export_loses_is_appended(form, monkeypatch):
    build = documents.build

    def build_without_footnotes(pages, name):
        for element in (element for page in pages.values() for element in page.walk()):
            if element.name == "footnote":
                element.text = ""
        return build(pages, name)

    for module in (builder, documents):
        monkeypatch.setattr(module, "build", build_without_footnotes)
    page = tag("footnote", "the <b> dose") + tag("text", "the limit")
    assert shown(form, page) == ["the limit", "the <b> dose"]


@pytest.mark.parametrize(
    ("runs", "output", "missing"),
    [
        (["the dog", "the cat"], "the dog", ["the cat"]),
        (["10", "10", "10"], "10 10", ["10"]),
        (["lead is <0.5 here"], "lead is here", ["<0.5"]),
        (["剂量低于限值"], "剂量", ["低于限值"]),
        (["剂量", "限值"], "剂量限值", []),
        (["paid", "✓"], "paid", ["✓"]),
    ],
)
def test_only_what_is_missing_is_found(runs, output, missing):
    assert find_missing(runs, [output]) == missing


# Generated pages. Each @ becomes a word of its own, so that it can be counted in the output.

SYNTAX = [*'<>&|*_`[]()#\\$%-=~!:"\n\t ', "\n\n", "<a ", "</", "<!--", "-->", "](", "]: ", "```"]
LOOKALIKES = ["<script>", "<table>", "<title>", "</code>", "&lt;", "1. ", "<_C_>", "<logo>"]
LEAVES = ["text", "paragraph", "title", "section_header_level_2", "list_item", "code", "formula"]
LEAVES += ["caption", "footnote", "page_header", "checkbox_selected", "reference", "key_0"]
CONTAINERS = ["ordered_list", "unordered_list", "otsl", "picture", "chart", "key_value_region"]
CONTAINERS += ["form", "inline", "document_index", "group"]
CELLS = ["<fcel>", "<ched>", "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<nl>"]

texts = st.lists(st.just("@") | st.sampled_from(SYNTAX + LOOKALIKES), max_size=8).map("".join)
places = st.sampled_from([AT, AT, "", "<loc_7>"])
cells = st.builds(str.__add__, st.sampled_from(CELLS), texts)
leaves = st.builds(tag, st.sampled_from([*LEAVES, "value_1"]), texts, places)
strays = st.builds(
    "<{}{}>".format, st.sampled_from(["", "/"]), st.sampled_from(LEAVES + CONTAINERS)
)
elements = st.recursive(
    leaves | cells | strays | texts,
    lambda inner: st.builds(
        tag,
        st.sampled_from([*CONTAINERS, "list_item"]),
        st.lists(inner, max_size=6).map("".join),
        places,
    ),
)


@settings(max_examples=100, deadline=None)
@given(st.lists(elements, max_size=6).map("".join), st.none() | st.integers(0, 400))
def test_no_word_is_lost_or_repeated(layout, cut):
    numbers = iter(range(10_000))
    page = re.sub("@", lambda _: f"w{next(numbers)}w", layout)[:cut]
    wanted = Counter(re.findall(r"w\d+w", page))
    for form in (*FORMS, "chunks"):
        found = Counter(re.findall(r"w\d+w", " ".join(shown(form, page))))
        assert set(found) == set(wanted), form
        # Markdown has no spans, so it repeats a cell in each place that it covers.
        repeats_cells = form in ("markdown", "chunks") and re.search("<[lux]cel>", page)
        repeats_headings = form == "chunks" and re.search("<title>|<section_header", page)
        if not (repeats_cells or repeats_headings):
            assert found == wanted, form
