"""Gets a file's bytes from wherever a request says they are."""

import asyncio
import binascii
import io
import re
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from PIL.Image import Image

from foveal.config.settings import Settings
from foveal.errors import RequestError, is_out_of_memory, quoted
from foveal.mm import formats
from foveal.mm.colour import as_seen, with_square_pixels
from foveal.mm.fetch import Charge, Fetcher, too_many_bytes
from foveal.mm.images import check_size
from foveal.mm.network import Guard, Resolver, resolve
from foveal.mm.video import frame_list
from foveal.protocol.chat import MediaFile, MediaPart, VideoPart

_BREAKS = b" \t\r\n"
_MAX_HEADER = 200
_FRAME_LIST_HEADER = re.compile(r"\s*data:video/jpeg(;[^,]{0,200})?,", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Sources:
    """Loads links, data URLs, paths, bytes and Pillow images, within the server's limits."""

    def __init__(self, settings: Settings, resolver: Resolver = resolve) -> None:
        self._settings = settings
        self._guards = {
            False: Guard(settings.allow_private_media, settings.allowed_media_domains, resolver),
            True: Guard(True, resolver=resolver),
        }
        self._fetchers: dict[bool, Fetcher] = {}

    async def load(self, part: MediaPart, charge: Charge) -> MediaFile:
        source = part.source
        if isinstance(source, MediaFile):
            return source
        if isinstance(source, str) and re.match(r"\s*https?:", source, re.IGNORECASE):
            data = await self._fetcher(part.trusted).fetch(source.strip(), charge)
            return await asyncio.to_thread(MediaFile.of, data)
        file = await asyncio.to_thread(lambda: MediaFile.of(self._load_here(source, part)))
        charge(len(file.data))
        return file

    async def aclose(self) -> None:
        for fetcher in self._fetchers.values():
            await fetcher.aclose()

    def _fetcher(self, trusted: bool) -> Fetcher:
        """Returns the fetcher for trusted or for guarded links, which never share a connection."""
        if trusted not in self._fetchers:
            self._fetchers[trusted] = Fetcher(
                self._guards[trusted],
                max_bytes=self._settings.max_image_bytes,
                timeout=self._settings.media_timeout,
            )
        return self._fetchers[trusted]

    def _load_here(self, source: str | bytes | Path | Image, part: MediaPart) -> bytes:
        limit = self._settings.max_image_bytes
        if isinstance(source, Image):
            return _uncompressed(source, self._settings.max_image_pixels)
        if isinstance(source, Path):
            data = _read_file(source, limit)
        elif isinstance(source, bytes):
            data = source
        elif re.match(r"\s*file:", source, re.IGNORECASE):
            data = _read_file(self._allowed_path(source.strip(), part.trusted), limit)
        elif _is_frame_list(source, part):
            data = _read_frame_list(source.partition(",")[2], limit)
        elif _is_surely_over(source, limit):
            raise too_many_bytes(limit)
        else:
            data = _read_inline(source.strip(), limit)
        if len(data) > limit:
            raise too_many_bytes(limit)
        return data

    def _allowed_path(self, url: str, trusted: bool) -> Path:
        folder = self._settings.allowed_local_media_path
        try:
            parts = urlsplit(url)
            path = Path(url2pathname(parts.path)).resolve()
        except (OSError, ValueError, RuntimeError):
            raise RequestError("the file: URL is not valid.", code="invalid_image_url") from None
        if parts.netloc not in ("", "localhost"):
            raise RequestError(
                "a file: URL needs three slashes, as in file:///data/photo.jpg.",
                code="invalid_image_url",
            )
        if trusted:
            return path
        if not folder or not path.is_relative_to(Path(folder).resolve()):
            raise RequestError(
                "the server reads files only under its --allowed-local-media-path. "
                "Send the image as a data URL.",
                code="media_not_allowed",
            )
        if path.exists() and not path.is_file():  # opening a pipe would never return
            raise RequestError(
                "the file: URL is not a regular file. Give an image's path.",
                code="invalid_image_url",
            )
        return path


def _read_file(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise RequestError(
            f"the file cannot be read ({error.strerror}). Check the path.", code="invalid_image_url"
        ) from None


def _uncompressed(image: Image, max_pixels: int) -> bytes:
    check_size(with_square_pixels(image), max_pixels)
    buffer = io.BytesIO()
    try:
        as_seen(image).save(buffer, "BMP")
    except (OSError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise RequestError(f"the image cannot be read ({error}).", code="invalid_image") from None
    return buffer.getvalue()


def _is_surely_over(text: str, limit: int) -> bool:
    """Says whether base64 must decode to over `limit`, without copying it.

    It allows for line breaks, and for percent escapes that may stand for them.
    """
    if len(text) <= limit:
        return False
    num_idle = _MAX_HEADER + sum(map(text.count, " \t\r\n")) + 3 * text.count("%")
    return (len(text) - num_idle) * 3 // 4 > limit


def _read_inline(text: str, limit: int) -> bytes:
    """Decodes a data URL, whatever type it states, or bare base64."""
    if text[:5].lower() == "data:":
        header, comma, payload = text.partition(",")
        if not comma:
            raise RequestError(
                "the data URL has no comma. Write data:image/png;base64,DATA.",
                code="invalid_image_url",
            )
        data = _from_base64(payload, limit)
        if data is not None:
            return data
        if "base64" not in header.lower():
            return _unquote(payload)
        raise RequestError(
            "the data URL's base64 is not valid. Encode the file's bytes again; in Python, "
            "base64.b64encode(data).decode().",
            code="invalid_image_url",
        )
    if scheme := re.match(r"([a-z][a-z0-9+.-]*):", text[:40], re.IGNORECASE):
        raise RequestError(
            f"{quoted(scheme[0])} links cannot be opened. Use an http(s) link or a data URL.",
            code="invalid_image_url",
        )
    data = _from_base64(text, limit)
    # A short path can be valid base64, so short data is accepted only if it is an image.
    if data is not None and (not text or len(text) > 300 or _is_image(data)):
        return data
    raise RequestError(
        "this is neither an http(s) link nor a data URL. Send a local file as a data URL, or as a "
        "file: URL under the server's --allowed-local-media-path.",
        code="invalid_image_url",
    )


def _is_frame_list(source: str, part: MediaPart) -> bool:
    """Says whether a data URL lists frames. In an image's part, a lone frame is that image."""
    if not _FRAME_LIST_HEADER.match(source):
        return False
    return isinstance(part, VideoPart) or source.count(",") > 1


def _read_frame_list(payload: str, limit: int) -> bytes:
    """Decodes images in base64 with commas between them, which is how vLLM takes frames."""
    if _is_surely_over(payload, limit):
        raise too_many_bytes(limit)
    frame_list.check_count(payload.count(",") + 1)
    frames = []
    for number, text in enumerate(payload.split(","), 1):
        frame = _from_base64(text, limit)
        if frame is None:
            raise RequestError(
                f"the base64 of frame {number} is not valid. Write data:video/jpeg;base64,A,B,... "
                "with nothing but each image's base64 between the commas.",
                code="invalid_image_url",
            )
        frames.append(frame)
    return frame_list.pack(frames)


def _from_base64(text: str, limit: int) -> bytes | None:
    if not text.isascii():
        return None
    letters = _unquote(text) if "%" in text else text.encode()
    letters = letters.translate(_URL_SAFE, _BREAKS).rstrip(b"=")
    if len(letters) * 3 // 4 > limit:
        raise too_many_bytes(limit)
    if len(letters) % 4 == 1:  # truncated; the image decoder gives the clearer error
        letters = letters[:-1]
    try:
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except binascii.Error:
        return None


def _unquote(text: str) -> bytes:
    """Decodes percent escapes in slices, because urllib makes an object for every escape."""
    slices = re.finditer(r".{1,65536}[^%]*", text, re.DOTALL)
    return b"".join(unquote_to_bytes(part[0].encode(errors="replace")) for part in slices)


def _is_image(data: bytes) -> bool:
    try:
        formats.identify(data)
    except RequestError:
        return False
    return True
