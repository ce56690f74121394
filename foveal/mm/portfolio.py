"""Takes the documents out of a PDF portfolio, whose own pages are only a cover."""

import io
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foveal.errors import RequestError, is_out_of_memory
from foveal.mm.pdf_pages import copy_plainly

if TYPE_CHECKING:
    from pypdf import PdfReader
    from pypdf.generic import EmbeddedFile
    from pypdfium2 import PdfDocument

MAX_FILES = 1000
MAX_BYTES = 256 << 20
MAX_DEPTH = 3
REMEDY = "Take its documents out in a PDF reader, and send those that you need."


@dataclass
class Unpacked:
    """What has been taken out of one file so far, with the portfolios within it."""

    num_files: int = 0
    num_bytes: int = 0


def unpack(
    document: "PdfDocument", data: bytes, total: Unpacked, depth: int
) -> Iterator[tuple[str, bytes]]:
    """Yields the name and data of each file in a portfolio, and nothing for any other PDF.

    An ordinary PDF's attachments, such as an invoice's XML, are not part of what it shows.
    """
    from pypdfium2 import PdfiumError

    num_files = document.count_attachments()
    if not num_files:
        return
    with suppress(PdfiumError):
        data = copy_plainly(document)
    if b"/Collection" not in data:
        return

    import pypdf  # pdfium neither tells a portfolio nor limits what it unpacks

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # its warnings quote the file
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        if "/Collection" not in reader.root_object:
            return
        total.num_files += num_files
        if total.num_files > MAX_FILES:
            raise _refusal(f"of more than {MAX_FILES:,} files")
        if depth >= MAX_DEPTH:
            raise _refusal(f"that lies within {MAX_DEPTH} others")
        for file in _list_files(reader, num_files):
            yield str(file.alternative_name or file.name), _read_file(file, total)
    except pypdf.errors.LimitReachedError:
        raise _too_large() from None
    except Exception as error:  # pypdf meets a broken structure with any kind of error
        if isinstance(error, RequestError) or is_out_of_memory(error):
            raise
        raise _refusal("whose files are damaged or missing") from None


def _list_files(reader: "PdfReader", num_files: int) -> list["EmbeddedFile"]:
    files = list(reader.attachment_list)
    if len(files) < num_files:  # pypdf skips a broken entry
        raise _refusal("whose files are damaged or missing")
    return files


def _read_file(file: "EmbeddedFile", total: Unpacked) -> bytes:
    import pypdf

    with pypdf.apply_configuration(
        maximum_declared_stream_length=MAX_BYTES,
        zlib_maximum_output_length=MAX_BYTES - total.num_bytes + 1,
    ):
        data = file.content
    total.num_bytes += len(data)
    if total.num_bytes > MAX_BYTES:
        raise _too_large()
    return data


def _too_large() -> RequestError:
    return _refusal(f"whose files come to more than {MAX_BYTES >> 20} MiB")


def _refusal(clause: str) -> RequestError:
    return RequestError(f"the PDF is a portfolio {clause}. {REMEDY}", code="invalid_document")
