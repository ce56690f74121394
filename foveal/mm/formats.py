"""Identifies a file's format, and strips broken metadata from files whose pixels are sound."""

import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Literal

from PIL.ExifTags import Base

from foveal.errors import RequestError

SUPPORTED = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC, JPEG 2000 or JPEG XL"
VIDEO_SUFFIXES = {
    ".mp4",
    ".m4v",
    ".mov",
    ".3gp",
    ".mkv",
    ".webm",
    ".avi",
    ".ts",
    ".mts",
    ".m2ts",
    ".mpg",
    ".mpeg",
    ".flv",
    ".wmv",
    ".ogv",
}
FRAME_LIST_MARK = b"\x89frames\n"  # begins the file that a list of frames is packed into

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
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JXL": rb"\0\0\0\x0cJXL |\xff\x0a",
}
# FFmpeg's name for each container that holds its own video. Playlists are not among them.
_CONTAINERS = {
    "mov": rb"....ftyp|[\0-\x1f]...(moov|mdat|wide|free)",
    "matroska": rb"\x1aE\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "mpegts": rb"(G.{187}){3}|(....G.{187}){3}",
    "mpeg": rb"\0\0\x01\xba",
    "flv": rb"FLV\x01",
    "asf": rb"0&\xb2u\x8ef\xcf\x11",
    "ogg": rb"OggS",
    "gif": _SIGNATURES["GIF"],
}
_WEBP_ANIMATED = 0b10  # among the flags of its VP8X chunk
_RAW = rb"II\*\0....CR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|FOVb|II.{4}HEAPCCDR|\0MRM|....ftypcrx "
_TIFF_SHORT = 3  # the type of a 16-bit value
_MAX_TAGS = 512
_RAW_PHOTOMETRICS = (32803, 34892)  # a colour filter array, and linear raw
_EXTERNAL_REFERENCE = rb"dref\0{7}.\0\0..(url |urn |alis)\0{4}"  # in an MP4 or a MOV
_HTML = "an HTML page, not an image. Use the file's direct link"
_PLAYLIST = "a playlist, which refers to other files. Send the video itself"
_MISTAKES = {
    rb"\s*<(!doctype html|html|head|body)": _HTML,
    rb"\s*(<[?!].*)?<svg": "an SVG drawing, which has no pixels. Convert it to PNG",
    rb"\s*<.*<(html|head|body|title|meta|script|div|p)\b": _HTML,
    rb"%PDF": "a PDF, not an image. Send it as a file part, or as pdf to embed it",
    rb"RIFF....WAVE|ID3[\x02-\x04]|\xff[\xfb\xf3\xf2\xf1]|fLaC": "audio, which is not supported",
    rb"\s*(#EXTM3U|ffconcat|\[playlist]|(<\?.*)?<MPD)": _PLAYLIST,
    rb"data:|iVBORw0KGgo|/9j/": "base64 text: the image was encoded twice. Encode it once",
}


def identify(data: bytes, is_document: bool = False) -> str:
    """Returns Pillow's name for the format, judging by the bytes alone."""
    if not data:
        raise RequestError("the image is empty (0 bytes). Send its data.", code="invalid_image")
    if _is_raw(data):
        raise RequestError(
            "the data is a camera's raw file, which has to be developed. Export it as JPEG.",
            code="invalid_image",
        )
    name = _image_format(data)
    if name:
        return name
    if is_video(data):
        raise RequestError(
            "the data is a video, not an image. Send it as a video_url part.", code="invalid_image"
        )
    if is_document and b"%PDF-" in data[:1024]:  # PDF readers allow that much before the header
        return "PDF"
    supported = f"PDF, {SUPPORTED}" if is_document else SUPPORTED
    what = _mistake(data) or f"in an unknown format. Send {supported}"
    raise RequestError(f"the data is {what}.", code="invalid_image")


def is_video(data: bytes) -> bool:
    """Says whether the data can only be a video. An animation can be an image too."""
    if data.startswith(FRAME_LIST_MARK):
        return True
    return bool(_container(data)) and not (_image_format(data) or _is_raw(data))


def is_animation(data: bytes) -> bool:
    """Says whether the data is an animated WebP or PNG."""
    match _image_format(data):
        case "WEBP":
            return data[12:16] == b"VP8X" and bool(int.from_bytes(data[20:21]) & _WEBP_ANIMATED)
        case "PNG":
            names = (chunk[4:8] for chunk in png_chunks(data))
            return next((name for name in names if name in (b"acTL", b"IDAT")), None) == b"acTL"
    return False


def find_container(data: bytes) -> str:
    """Returns FFmpeg's name for a video's format, judging by the bytes alone."""
    name = _container(data)
    if name and (name == "gif" or is_video(data)):
        if name != "mov" or not re.search(_EXTERNAL_REFERENCE, data, re.S):
            return name
        what = "a video that refers to other files. Export it as one file"
    elif _image_format(data):
        what = "an image, not a video. Send it as an image_url part"
    elif not data:
        what = "empty (0 bytes). Send the video"
    else:
        what = _mistake(data) or "in an unknown format. Send MP4, MOV, WebM, MKV or AVI"
        what = what.replace("not an image", "not a video")
    raise RequestError(f"the data is {what}.", code="invalid_video")


def _container(data: bytes) -> str | None:
    return _find_format(_CONTAINERS, data[:1024])


def _is_raw(data: bytes) -> bool:
    """Says whether the data is a camera's raw file.

    Most are TIFFs whose first page is a thumbnail, which Pillow would gladly read.
    """
    if re.match(_RAW, data[:32], re.S):
        return True
    if not data.startswith((b"II*\0", b"MM\0*")):
        return False
    tags = _read_first_tags(data)
    is_thumbnail = tags.get(Base.NewSubfileType, 0) & 1 and Base.SubIFDs in tags
    is_dng = Base.DNGVersion in tags or Base.DNGPrivateData in tags
    has_raw_pixels = tags.get(Base.PhotometricInterpretation) in _RAW_PHOTOMETRICS
    return bool(is_thumbnail or is_dng or has_raw_pixels)


def _read_first_tags(data: bytes) -> dict[int, int]:
    """Returns the tags of a TIFF's first directory, each with its first value or its offset."""
    order: Literal["little", "big"] = "little" if data[:2] == b"II" else "big"

    def number(at: int, size: int) -> int:
        return int.from_bytes(data[at : at + size], order)

    directory = number(4, 4)
    tags = {}
    for index in range(min(number(directory, 2), _MAX_TAGS)):
        entry = directory + 2 + 12 * index
        is_short = number(entry + 2, 2) == _TIFF_SHORT
        tags[number(entry, 2)] = number(entry + 8, 2 if is_short else 4)
    return tags


def is_recognised(data: bytes) -> bool:
    """Says whether `identify` can name the data, as an image or as a common mistake."""
    return bool(
        not data or _image_format(data) or _container(data) or _mistake(data) or _is_raw(data)
    )


def _image_format(data: bytes) -> str | None:
    return _find_format(_SIGNATURES, data[:64])


def _mistake(data: bytes) -> str | None:
    head = data[:2048].removeprefix(b"\xef\xbb\xbf")
    for pattern, description in _MISTAKES.items():
        if re.match(pattern, head, re.S | re.I):
            return description
    return None


def _find_format(signatures: Mapping[str, bytes], head: bytes) -> str | None:
    for name, signature in signatures.items():
        if re.match(signature, head, re.S):
            return name
    return None


def without_metadata(data: bytes, kind: str) -> bytes:
    """Returns the file with only the metadata that its pixels and their orientation need."""
    if kind == "PNG":
        return data[:8] + b"".join(_essential_png_chunks(data))
    if kind == "JPEG":
        return data[:2] + b"".join(_jpeg_segments(data))
    return data


def png_chunks(data: bytes) -> Iterator[bytes]:
    at = 8
    while at < len(data):
        chunk = data[at : at + 12 + int.from_bytes(data[at : at + 4])]
        yield chunk
        at += len(chunk)


def _essential_png_chunks(data: bytes) -> Iterator[bytes]:
    for chunk in png_chunks(data):
        name = chunk[4:8]
        is_sound = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if name[:1].isupper() or name == b"tRNS" or (name == b"eXIf" and is_sound):
            yield chunk


def _jpeg_segments(data: bytes) -> Iterator[bytes]:
    at = 2
    while data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] not in (b"\xda", b""):
        segment = data[at : at + 2 + int.from_bytes(data[at + 2 : at + 4])]
        # APP14 says how the colours are coded.
        if not 0xE0 <= segment[1] <= 0xED or segment[4:8] == b"Exif":
            yield segment
        at += len(segment)
    yield data[at:]
