"""A PDF portfolio is read with its documents, or refused by name."""

import io
import zlib

import numpy as np
import pypdf
import pytest

from foveal.errors import RequestError
from foveal.mm import portfolio
from foveal.mm.pdf import PdfReader
from tests.helpers import HELVETICA, encoded, pdf_of, pdf_stream, picture, text_pdf


def with_files(files, catalog="/Collection << /View /D >>"):
    """A PDF whose one page says "cover", with these files in it."""
    names = " ".join(f"({name}) {5 + 2 * index} 0 R" for index, name in enumerate(files))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} /Names << /EmbeddedFiles << /Names [{names}] "
        ">> >> >>",
        "<< /Type /Pages /Count 1 /Kids [3 0 R] /MediaBox [0 0 200 100] >>",
        f"<< /Type /Page /Parent 2 0 R /Contents 4 0 R {HELVETICA} >>",
        pdf_stream("BT /F 12 Tf 10 50 Td (cover) Tj ET"),
    ]
    for name, data in files.items():
        objects.append(f"<< /Type /Filespec /F ({name}) /EF << /F {len(objects) + 2} 0 R >> >>")
        objects.append(pdf_stream(zlib.compress(data).decode("latin-1"), "/Filter /FlateDecode"))
    return pdf_of(*objects)


def texts(data):
    reader = PdfReader(data, 10**7)
    return [reader.read_text(page).text for page in range(1, reader.count_pages() + 1)]


def test_the_documents_follow_the_cover():
    letter = text_pdf("one", "two")
    inner = with_files({"d.pdf": text_pdf("three")})
    data = with_files({"a.pdf": letter, "b.png": encoded(picture()), "c.pdf": inner})
    assert texts(data) == ["cover", "one", "two", "", "cover", "three"]
    reader = PdfReader(data, 10**7)
    assert np.array_equal(reader.read(3, None), PdfReader(letter, 10**7).read(2, None))
    assert np.array_equal(reader.read(4, None), picture())


def test_a_portfolio_that_is_locked_only_against_changes_is_read():
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(with_files({"a.pdf": text_pdf("one")})))
    writer.encrypt(user_password="", owner_password="owner", algorithm="RC4-128")
    locked = io.BytesIO()
    writer.write(locked)
    assert texts(locked.getvalue()) == ["cover", "one"]


@pytest.mark.parametrize("catalog", ["", "/Lang (/Collection)"])
def test_an_ordinary_pdf_is_read_without_its_attachments(catalog):
    files = {"factur-x.xml": b"<invoice/>", "terms.pdf": text_pdf("terms")}
    assert texts(with_files(files, catalog)) == ["cover"]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("b.docx", b"PK\3\4", "portfolio, and its file 'b.docx' is neither a PDF nor an image"),
        ("b.pdf", b"%PDF-1.7", "portfolio's file 'b.pdf', the PDF is truncated"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(name, data, words):
    with pytest.raises(RequestError, match=words):
        texts(with_files({"a.pdf": text_pdf("one"), name: data}))


def test_a_file_that_is_only_linked_is_not_passed_over():
    with pytest.raises(RequestError, match="portfolio whose files are damaged or missing"):
        texts(with_files({"a.pdf": text_pdf("one")}).replace(b"/EF", b"/XX"))


def test_number_size_and_nesting_are_limited(monkeypatch):
    page = text_pdf("one")
    with pytest.raises(RequestError, match="more than 1,000 files"):
        texts(with_files({f"{number}.pdf": page for number in range(1001)}))

    nested = page
    for _ in range(4):
        nested = with_files({"a.pdf": nested})
    with pytest.raises(RequestError, match="within 3 others"):
        texts(nested)

    monkeypatch.setattr(portfolio, "MAX_BYTES", 1 << 20)
    padded = page + bytes(600_000)
    with pytest.raises(RequestError, match="more than 1 MiB"):
        texts(with_files({"a.pdf": padded, "b.pdf": with_files({"c.pdf": padded})}))
