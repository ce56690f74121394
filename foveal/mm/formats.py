"""Identifies a file's format, and strips broken metadata from files whose pixels are sound."""

import re
import zlib
from collections.abc import Iterator

from foveal.errors import RequestError

SUPPORTED = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC"

# Pillow's name for each format, by how its files begin.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}.\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(....){0,6}avi[fs]",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)",
}
_HTML = "an HTML page, not an image. Use the file's direct link"
_MISTAKES = {
    rb"\s*<(!doctype html|html|head|body)": _HTML,
    rb"\s*(<[?!].*)?<svg": "an SVG drawing, which has no pixels. Convert it to PNG",
    rb"\s*<.*<(html|head|body|title|meta|script|div|p)\b": _HTML,
    rb"%PDF": "a PDF, not an image. Send it as a file part",
    rb"....ftyp": "a video, not an image. Send its frames as JPEG",
    rb"data:|iVBORw0KGgo|/9j/": "base64 text: the image was encoded twice. Encode it once",
}


def identify(data: bytes, is_document: bool = False) -> str:
    """Returns Pillow's name for the format, judging by the bytes alone."""
    if not data:
        raise RequestError("the image is empty (0 bytes). Send its data.", code="invalid_image")
    if name := _image_format(data):
        return name
    if is_document and b"%PDF-" in data[:1024]:  # PDF readers allow that much before the header
        return "PDF"
    what = _mistake(data) or f"in an unknown format. Send {'PDF, ' * is_document}{SUPPORTED}"
    raise RequestError(f"the data is {what}.", code="invalid_image")


def is_recognised(data: bytes) -> bool:
    """Says whether `identify` can name the data, as an image or as a common mistake."""
    return bool(not data or _image_format(data) or _mistake(data))


def _image_format(data: bytes) -> str | None:
    return next((n for n, mark in _SIGNATURES.items() if re.match(mark, data[:64], re.S)), None)


def _mistake(data: bytes) -> str | None:
    head = data[:2048].removeprefix(b"\xef\xbb\xbf")
    return next((w for mark, w in _MISTAKES.items() if re.match(mark, head, re.S | re.I)), None)


def without_metadata(data: bytes, kind: str) -> bytes:
    """Returns the file with only the metadata that its pixels and their orientation need."""
    if kind == "PNG":
        return data[:8] + b"".join(_png_chunks(data))
    if kind == "JPEG":
        return data[:2] + b"".join(_jpeg_segments(data))
    return data


def _png_chunks(data: bytes) -> Iterator[bytes]:
    at = 8
    while at < len(data):
        chunk = data[at : at + 12 + int.from_bytes(data[at : at + 4])]
        name, sound = chunk[4:8], zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if name[:1].isupper() or name == b"tRNS" or (name == b"eXIf" and sound):
            yield chunk
        at += len(chunk)


def _jpeg_segments(data: bytes) -> Iterator[bytes]:
    at = 2
    while data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] not in (b"\xda", b""):
        segment = data[at : at + 2 + int.from_bytes(data[at + 2 : at + 4])]
        # APP14 says how the colours are coded.
        if not 0xE0 <= segment[1] <= 0xED or segment[4:8] == b"Exif":
            yield segment
        at += len(segment)
    yield data[at:]
