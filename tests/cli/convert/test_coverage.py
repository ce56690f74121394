"""How much of a text layer a model wrote, and which layers are to be believed."""

import codecs

import pypdfium2
import pytest

from foveal.cli.convert.coverage import Regions, check_page
from foveal.cli.convert.tree import read_written
from foveal.mm.boxes import Box
from foveal.mm.pdf import PdfReader
from foveal.mm.pdf_text import TextLayer, TextLine
from tests.helpers import HELVETICA, pdf_of, pdf_stream

LINES = [
    "Harbour Supplies",
    "The tenant shall return the keys on the last day of the lease.",
    "Any damage beyond ordinary wear is charged to the deposit.",
    "Notice has to be given in writing, three months beforehand.",
    "The landlord repairs the roof, the boiler and the windows.",
    "Pets are welcome if the neighbours have no objection to them.",
]
JUNK = ["~ i l |; ee . ,' fi", "Tlie tcnanl slia11 rctum", "., _ wW Ss ttt rn rn", "xX qz ‘‘ ®"] * 3  # noqa: RUF001


def layer(lines, is_scan=False):
    boxes = [Box(0.1, row / 20, 0.9, (row + 0.5) / 20) for row in range(len(lines))]
    return TextLayer(tuple(map(TextLine, lines, boxes)), is_scan)


def check(written, lines, is_scan=False, **regions):
    found = check_page(" ".join(written), Regions(**regions), layer(lines, is_scan))
    return found, [block.text for block in found.missing]


def test_order_spacing_case_and_ligatures_do_not_count():
    lines = [*LINES, "O F F I C E of the ﬁrst clerk, Mu¨ller", "東京都千代田区の事務所"]
    found, missing = check(
        ["東京都 千代田区の事務所 Office of the first clerk, Müller", *LINES[::-1]], lines
    )
    assert (found.coverage, missing) == (1, [])


def test_a_skipped_line_is_added_to_a_page_that_is_still_good():
    found, missing = check(LINES[1:], LINES)
    assert (found.is_poor, missing) == (False, ["Harbour Supplies"])


@pytest.mark.parametrize(
    ("text", "top", "is_added"),
    [
        ("17", 0.9, False),
        ("- 17 -", 0.03, False),
        ("17", 0.5, True),
        ("$99.50", 0.9, True),
        ("45%", 0.5, True),
    ],
)
def test_a_skipped_number_is_added_unless_it_is_the_pages(text, top, is_added):
    number = TextLine(text, Box(0.4, top, 0.6, top + 0.02))
    found = check_page(" ".join(LINES), Regions(), TextLayer((*layer(LINES).lines, number)))
    assert found.missing == ((number,) if is_added else ())


@pytest.mark.parametrize("is_scan", [False, True])
def test_a_page_that_lost_most_lines_is_poor(is_scan):
    found, missing = check(LINES[:2], LINES, is_scan)
    assert (found.is_poor, missing) == (True, LINES[2:])


def test_one_row_does_not_stand_for_ten_that_are_alike():
    found, missing = check(["Coffee, large 3.25"] * 2, ["Coffee, large 3.25"] * 10)
    assert (found.coverage, len(missing)) == (0.2, 8)


def test_text_that_the_model_made_up_is_poor():
    found, missing = check(["It was a dark and stormy night. " * 12], LINES)
    assert (found.is_poor, missing) == (True, LINES)


@pytest.mark.parametrize("written", [LINES, []], ids=["a page", "a photo"])
@pytest.mark.parametrize(
    ("lines", "is_scan"),
    [
        (JUNK, True),
        (["".join(chr(ord(letter) - 29) for letter in line) for line in LINES], False),
        (["\ue001\ue002\ue003 \ue004\ue005 12"] * 20, False),
    ],
    ids=["OCR", "a font without an encoding", "private characters"],
)
def test_a_junk_layer_marks_nothing(written, lines, is_scan):
    found, missing = check(written, lines, is_scan)
    assert (found.coverage, missing) == (None, [])


def test_a_scans_layer_is_not_believed_over_a_model_that_read_it_otherwise():
    assert check(LINES, [codecs.encode(line, "rot13") for line in LINES], True)[0].coverage is None


def test_a_scans_layer_completes_a_page_on_which_the_model_looped():
    written = LINES[0] + " and so on" * 100
    found = check_page(written, Regions(), layer(LINES, is_scan=True), has_failed=True)
    assert [block.text for block in found.missing] == LINES[1:]


def test_a_scans_misread_letters_and_specks_are_not_added():
    lines = [line.replace("rn", "m").replace("h", "b", 1) for line in LINES] + ["ee wW"]
    found, missing = check(LINES, lines, is_scan=True)
    assert (found.coverage > 0.85, missing) == (True, [])


def test_a_row_that_an_inaccurate_layer_garbled_is_no_sentence():
    garbled = "ost oss | oxor foos osso | uit oon"
    assert check([*LINES, "0.927 0.853 0.915 0.901"], [*LINES, garbled], is_scan=True)[1] == []


def test_a_scans_skipped_sentence_or_amount_is_added():
    assert check(LINES, [*LINES, "Penalty: 250 EUR", "ee ,"], True)[1] == ["Penalty: 250 EUR"]
    assert check(LINES[:-1], LINES, is_scan=True)[1] == LINES[-1:]


def test_a_table_of_contents_is_no_junk():
    assert check([], [f"{line} {'. ' * 60}7" for line in LINES])[0].coverage == 0


def test_a_figures_labels_are_kept_but_not_counted_unless_they_are_prose():
    figure = (Box(0, 0.3, 1, 1),)
    found, missing = check(LINES, [*LINES, "Rainfall", "0 10 20 30", "Jan Feb"], figures=figure)
    assert (found.coverage, missing) == (1, ["Rainfall\n0 10 20 30\nJan Feb"])
    for prose in (LINES[1:], ["承租人应当在租期的最后一天交还钥匙"] * 3):
        found, missing = check([], prose, figures=(Box(),))
        assert (found.is_poor, missing) == (True, prose)


def test_skipped_rows_of_numbers_are_added():
    rows = [f"{2000 + n} {n**3}.9 {7**n % 9973}.1" for n in range(12)]
    assert check(rows[2:], rows)[1] == rows[:2]


def test_skipped_code_is_added_with_its_closing_brace():
    code = ["while (has_more()) {", "print(next_item());", "}"]
    assert check(LINES, [*LINES, "* * *", *code])[1] == code


def test_a_list_of_codes_is_no_junk():
    assert check([], [f"SKU100{n}A X{n}B12 1 EUR" for n in range(9)])[0].is_poor


def test_a_table_in_html_is_judged_by_its_cells():
    rows = [(f"A{n}", str(n * 37), "kg") for n in range(12)]
    html = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    found = check_page(*read_written(f"<table>{html}</table>"), layer(list(map(" ".join, rows))))
    assert found == (1, ())


def one_page(content, entries=""):
    page = f"/MediaBox [50 50 450 550] {entries} /Contents 4 0 R {HELVETICA}"
    return pdf_of(
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Count 1 /Kids [3 0 R] >>",
        f"<< /Type /Page /Parent 2 0 R {page} >>",
        pdf_stream(content),
    )


def read_lines(content, entries=""):
    return PdfReader(one_page(content, entries), 10**8).read_text(1).lines


def test_words_that_the_page_does_not_show_are_not_read():
    lines = read_lines(
        "BT /F 10 Tf 100 500 Td (I - the informant is) Tj 150 0 Td (Jane Roe) Tj ET "
        "245 495 80 16 re f "
        "BT /F 20 Tf 100 400 Td (Shadow) Tj 2 -2 Td (Shadow) Tj ET "
        "90 302 100 1 re f 90 202 100 1 re f "
        "1 g BT /F 10 Tf 100 300 Td (white) Tj ET "
        "0 g BT /F 10 Tf 3 Tr 100 200 Td (invisible) Tj ET"
    )
    assert [line.text for line in lines] == ["I - the informant is", "Shadow"]


@pytest.mark.parametrize("size", [7, 10, 24])
@pytest.mark.parametrize(
    ("before", "secret", "after", "shown"),
    [
        ("Account:", "4929123456781234", "", "Account:"),
        ("The witness ", "Jane Roe", ", a nurse", "The witness , a nurse"),
        ("Mail ", "jane.roe", "@example.org", "Mail @example.org"),
        ("Card 12", "3456", "78", "Card 12 78"),
        ("Grade ", "F", ".", "Grade ."),
    ],
)
def test_a_tight_bar_hides_its_part_of_a_word(size, before, secret, after, shown):
    text = f"BT /F {size} Tf 60 500 Td ({before}{secret}{after}) Tj ET "
    with pypdfium2.PdfDocument(one_page(text)) as document:
        characters = document[0].get_textpage()
        boxes = [characters.get_charbox(len(before) + index) for index in range(len(secret))]
    lefts, bottoms, rights, tops = zip(*boxes, strict=True)
    left, bottom = min(lefts), min(bottoms)
    bar = f"{left} {bottom} {max(rights) - left} {max(tops) - bottom} re f"
    assert TextLayer(read_lines(text + bar)).text == shown


@pytest.mark.parametrize("size", [4, 10, 30])
def test_thin_and_solid_characters_are_read(size):
    text = "I - well. a=6: III | ILL_..."
    assert [line.text for line in read_lines(f"BT /F {size} Tf 60 500 Td ({text}) Tj ET")] == [text]


def test_a_bars_label_does_not_show_what_is_under_the_bar():
    lines = read_lines(
        "BT /F 10 Tf 100 500 Td (Jane Roe Smith) Tj ET 95 495 80 16 re f "
        "1 g BT /F 10 Tf 104 500 Td (REDACTED) Tj ET"
    )
    assert TextLayer(lines).text == "REDACTED"


def test_small_print_beside_a_letterhead_is_a_line_of_its_own():
    content = "BT /F 40 Tf 60 480 Td (KESTREL) Tj /F 10 Tf 215 8 Td (No. 88213) Tj ET"
    assert [line.text for line in read_lines(content)] == ["KESTREL", "No. 88213"]


def test_a_hyphen_ends_its_line_and_stays_in_it():
    lines = ["Give notice of the in-", "spection, and name part AB-", "1234 in it."]
    content = "BT /F 10 Tf 12 TL 60 500 Td " + " ".join(f"({line}) '" for line in lines) + " ET"
    read = read_lines(content)
    assert [line.text for line in read] == lines
    assert "the inspection, and" in TextLayer(read).text


def check_table(written, rows):
    """Draws the rows one by one, with their cells far apart, and returns what is added to them."""
    step = 380 // len(rows[0])
    content = "".join(
        f"BT /F 8 Tf {60 + step * column} {450 - 11 * number} Td ({cell}) Tj ET "
        for number, row in enumerate(rows)
        for column, cell in enumerate(row)
    )
    found = check_page(" ".join(written), Regions(), TextLayer(read_lines(content)))
    return found.coverage, [block.text for block in found.missing]


SLIP = [("Soup", "6.50"), ("Tea", "2.00"), ("Total", "8.50"), ("Year", "2026")]
ORDER = [(f"Part {name}", "Standard", "2", "0.93", "-") for name in ("Alder", "Birch", "Cedar")]
COLUMNS = [
    ("Sales rose in all of our four regions,", "Costs fell in June and again in July,"),
    ("and most of all along the west coast.", "as fuel was cheaper than we had feared."),
]


def test_a_slip_may_be_read_column_by_column():
    labels, prices = zip(*SLIP, strict=True)
    assert check_table(labels + prices, SLIP) == (1, [])


@pytest.mark.parametrize("rows", [ORDER, [*ORDER[:2], ("7", "2", "9", "12", "3")]])
def test_a_skipped_row_is_added_whole_though_others_have_its_cells(rows):
    for skipped in rows:
        written = [cell for row in rows if row is not skipped for cell in row]
        assert check_table(written, rows)[1] == [" ".join(skipped)]


def test_a_skipped_column_is_added_without_the_one_beside_it():
    left, right = map("\n".join, zip(*COLUMNS, strict=True))
    assert check_table([left], COLUMNS)[1] == [right]
    assert check_table([], COLUMNS)[1] == [left, right]


def test_a_skipped_column_of_short_numbers_is_added():
    rows = [(LINES[number][:20], f"{number}.5") for number in range(5)]
    written = [f"{text} 05152535" for text, _ in rows]
    assert check_table(written, rows)[1] == ["0.5\n1.5\n2.5\n3.5\n4.5"]


@pytest.mark.parametrize(("drawn", "written"), [("1 200", "1200"), ("1200", "1 200")])
def test_a_space_between_thousands_does_not_count(drawn, written):
    assert check_table([LINES[1][:30], written], [(LINES[1][:30], drawn)]) == (1, [])


def test_a_skipped_number_is_added_though_a_later_sentence_has_it():
    sentence = "Pay 950 by the last day of the lease."
    assert check([*LINES, sentence], [*LINES, "950", sentence])[1] == ["950"]


def test_a_scans_layer_is_read_from_under_its_image():
    stripes = "BI /W 400 /H 1 /CS /G /BPC 8 /F /AHx ID " + "00ff" * 200 + "> EI"
    lines = read_lines(f"BT /F 10 Tf 100 400 Td (Under) Tj ET 400 0 0 500 50 50 cm {stripes}")
    assert [line.text for line in lines] == ["Under"]


def test_a_misread_cell_is_added_without_its_row():
    rows = [(str(year), str(year - 1613), str(year - 1239)) for year in range(2018, 2023)]
    written = [cell.replace("408", "406") for row in rows for cell in row]
    assert check_table(written, rows)[1] == ["408"]


def test_the_numbers_of_a_manuscripts_lines_are_not_missed():
    assert check(LINES, [*LINES, *map(str, range(1, 13))])[1] == []
    scores = [str(70 + 5 * number % 12) for number in range(12)]
    assert check(LINES, [*scores, *LINES])[1] == scores[3:]  # the first are in the page's head
    assert check(LINES, [*LINES, "1", "2", ")"])[1] == ["1", "2", ")"]
    assert check(LINES, [*LINES, ")"])[1] == []


def test_an_arabic_layer_with_words_turned_round_marks_nothing():
    lines = ["يجب على المستأجر إعادة المفاتيح", "في اليوم الأخير من عقد الإيجار"]
    assert check(lines, lines)[0].coverage == 1
    assert check(lines, [lines[0], lines[1][::-1]]) == ((None, ()), [])


def test_lines_that_run_sideways_are_no_row():
    content = "BT /F 10 Tf 12 TL 60 500 Td (Meter: 88213) ' (Keys: three) ' ET"
    lines = read_lines(content, "/Rotate 90")
    found = check_page(" ".join(LINES), Regions(), TextLayer((*layer(LINES).lines, *lines)))
    assert found.missing == lines


def test_a_lists_numbers_are_not_missed():
    markers = ["1.", "2)", "(c)", "iii.", "viii.", "17"]
    items = [(marker, line[:30]) for marker, line in zip(markers, LINES, strict=True)]
    assert check_table([text for _, text in items], items)[1] == []


@pytest.mark.parametrize(
    ("rotation", "corner"), [(0, (0.1, 0.2)), (90, (0.8, 0.1)), (180, (0.9, 0.8))]
)
def test_a_line_is_placed_where_it_is_seen(rotation, corner):
    content = "BT /F 4 Tf 90 450 Td (Hi) Tj 0 -900 Td (outside) Tj ET"
    ((text, box),) = read_lines(content, f"/Rotate {rotation}")
    assert text == "Hi"
    assert box == pytest.approx(corner * 2, abs=0.015)
