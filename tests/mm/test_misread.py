"""Files that a plain reader shows wrongly, without any error."""

import io

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageDraw

from foveal.cli.batch.inputs import find_sources
from foveal.errors import RequestError
from foveal.mm.decode import decode, open_file
from tests.helpers import HELVETICA, encoded, pdf_of, pdf_stream, picture

MANY = 10**9


def seen(data, page=None):
    return np.asarray(decode(data, MANY, page), int)


def lettering(*colours, sheet=None):
    draw = ImageDraw.Draw(image := Image.new("RGBA", (300, 100)))
    draw.rounded_rectangle((5, 5, 295, 95), 20, fill=sheet, width=0)
    for number, colour in enumerate(colours):
        draw.text((20 + 140 * number, 25), "STOP", colour, font_size=50)
    return encoded(image)


@pytest.mark.parametrize(
    ("data", "background"),
    [
        (lettering("white"), 0),
        (lettering("white", "red"), 0),
        (lettering("white", "black"), 128),
        (lettering("black"), 255),
        (lettering("black", sheet="white"), 255),
    ],
    ids=["light", "light and colour", "light and dark", "dark", "a sheet"],
)
def test_the_background_keeps_transparent_content_visible(data, background):
    assert seen(data)[0, 0].tolist() == [background] * 3


@pytest.mark.parametrize(
    ("kind", "dpi", "size"),
    [("TIFF", (204, 98), (90, 125)), ("PNG", (100, 200), (180, 60)), ("JPEG", (96, 72), (90, 60))],
)
def test_pixels_become_square(kind, dpi, size):
    assert decode(encoded(picture(), kind, dpi=dpi), MANY).size == size


@pytest.mark.parametrize(("transfer", "white", "grey"), [(16, 0.58, 0.38), (18, 0.75, 0.38)])
def test_hdr_has_its_white_and_its_grey_where_bt_2408_puts_them(transfer, white, grey):
    levels = np.full((64, 64, 3), int(white * 65535), np.uint16)
    levels[32:] = grey * 65535
    file = pillow_heif.from_bytes("RGB;16", (64, 64), levels.tobytes())
    stated = {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    file.save(buffer := io.BytesIO(), quality=-1, **stated)
    pixels = seen(buffer.getvalue())
    assert pixels[8, 8].min() > 245
    assert pixels[56, 8] == pytest.approx(100, abs=5)  # 26 nits of 203


@pytest.mark.parametrize("size", [(90, 60), (64, 48), (700, 33)])
def test_jpeg_2000_and_jpeg_xl_are_read(size):
    pixels = np.asarray(picture(size=size))
    xl = [bytes(imagecodecs.jpegxl_encode(pixels, lossless=True, usecontainer=c)) for c in (0, 1)]
    for data in [*xl, *(encoded(picture(size=size), "JPEG2000", no_jp2=bare) for bare in (0, 1))]:
        assert np.array_equal(seen(data), pixels)
        with pytest.raises(RequestError, match=f"is {size[0]}x{size[1]}"):
            decode(data, 100)


def test_raw_files_are_refused_by_name():
    with tifffile.TiffWriter(nef := io.BytesIO()) as file:
        file.write(np.asarray(picture()), subfiletype=1, subifds=1)
        file.write(np.zeros((600, 900), np.uint16))
    dng = encoded(picture(), "TIFF", tiffinfo={50706: b"\1\4\0\0"})
    for data in (nef.getvalue(), dng, b"FUJIFILMCCD-RAW 0201", b"\0\0\0\x18ftypcrx \0\0\0\1"):
        with pytest.raises(RequestError, match="raw file"):
            decode(data, MANY)


def one_page(content, entries=HELVETICA, *more, size="300 200", catalog=""):
    return pdf_of(
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        "<< /Type /Pages /Count 1 /Kids [3 0 R] >>",
        f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {size}] /Contents 4 0 R {entries} >>",
        pdf_stream(content),
        *more,
    )


def test_a_field_is_drawn_on_a_page_that_has_left_its_form():
    field = "<< /Subtype /Widget /FT /Tx /T (a) /F 4 /Rect [9 9 99 59] /AP << /N 5 0 R >> >>"
    value = pdf_stream(
        "BT /F 30 Tf 2 9 Td (88) Tj ET", f"/Subtype /Form /BBox [0 0 90 50] {HELVETICA}"
    )
    assert seen(one_page("", f"/Annots [{field}]", value), 1).min() < 50


@pytest.mark.parametrize("mode", [0, 3])
def test_text_whose_font_is_missing_is_never_a_blank_page_unless_it_is_hidden(mode):
    system = "/CIDSystemInfo << /Registry (Adobe) /Ordering (Korea1) /Supplement 1 >>"
    inner = f"<< /Type /Font /Subtype /CIDFontType0 /BaseFont /Gothic {system} >>"
    font = f"/Subtype /Type0 /BaseFont /Gothic /Encoding /UniKS-UCS2-H /DescendantFonts [{inner}]"
    entries = f"/Resources << /Font << /F << /Type /Font {font} >> >> >>"
    try:
        pixels = seen(one_page(f"BT {mode} Tr /F 40 Tf 9 90 Td <d55cae00> Tj ET", entries), 1)
        outcome = "blank" if pixels.min() == 255 else "drawn"
    except RequestError as error:
        outcome = "named" if "'Gothic'" in str(error) else str(error)
    assert outcome in (["blank"] if mode else ["drawn", "named"])


def test_a_long_page_is_cut_into_parts_from_the_top():
    words = "BT /F 12 Tf 9 4950 Td (first) Tj 0 -4900 Td (last) Tj ET"
    reader = open_file(one_page(words, size="600 5000"), MANY, True)
    pages = range(1, reader.count_pages() + 1)
    assert [reader.read_text(page).text for page in pages] == ["first", "", "", "", "", "last"]
    images = [reader.read(page, None) for page in pages]
    assert [np.asarray(image).min() < 99 for image in images] == [True, *[False] * 4, True]
    assert {image.width for image in images} <= {1250, 1251}


def test_a_dynamic_xfa_form_is_refused_by_name():
    form = "/NeedsRendering true /AcroForm << /Fields [] /XFA 5 0 R >>"
    with pytest.raises(RequestError, match="XFA form"):
        seen(one_page("", HELVETICA, pdf_stream("<xdp/>"), catalog=form), 1)


def test_a_storage_boxs_own_folders_are_skipped_unless_named(tmp_path):
    for name in ("a.HIF", "@eaDir/b.png", "$Recycle.Bin/c.png", "#recycle/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = find_sources([str(tmp_path), str(tmp_path / "#recycle")])
    assert found == [str(tmp_path / "a.HIF"), str(tmp_path / "#recycle/d.png")]
