"""Unpacks a gzip stream as its chunks arrive, within a limit on its size."""

import zlib

_MAX_MEMBERS = 100_000  # bgzip writes one for each 64 KiB, and each takes time to set up
# zlib copies the input that follows a member, so it is given little at a time.
_SLICE_BYTES = 16 * 1024
_GZIP_OR_ZLIB_HEADER = zlib.MAX_WBITS | 32
_GZIP_FIRST_BYTE = 0x1F


class InflateError(Exception):
    """The stream cannot be unpacked. The message says why, as in "is damaged"."""


class Inflater:
    """Unpacks one stream, which may be several gzip members in a row.

    It gives at most one byte more than `max_bytes` in all, by which its caller knows that the
    stream is too large. Bytes after the last member are neither unpacked nor kept.
    """

    def __init__(self, max_bytes: int) -> None:
        self.has_trailing_bytes = False
        self._room = max_bytes + 1
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB_HEADER)
        self._num_members = 1

    def feed(self, chunk: bytes) -> bytes:
        """Returns what the stream's next chunk unpacks to."""
        pieces = []
        for start in range(0, len(chunk), _SLICE_BYTES):
            packed = chunk[start : start + _SLICE_BYTES]
            while packed and self._room and not self.has_trailing_bytes:
                if not self._member.eof:
                    pieces.append(self._unpack(packed))
                    packed = self._member.unused_data
                elif packed[0] == _GZIP_FIRST_BYTE:
                    self._begin_member()
                else:
                    self.has_trailing_bytes = True
        return b"".join(pieces)

    def finish(self) -> None:
        """Raises if the stream has ended inside a member."""
        if not self._member.eof:
            raise InflateError("is truncated")

    def _unpack(self, packed: bytes) -> bytes:
        try:
            piece = self._member.decompress(packed, self._room)
        except zlib.error:
            raise InflateError("is damaged") from None
        self._room -= len(piece)
        return piece

    def _begin_member(self) -> None:
        if self._num_members == _MAX_MEMBERS:
            raise InflateError(f"has over {_MAX_MEMBERS:,} members")
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB_HEADER)
        self._num_members += 1
