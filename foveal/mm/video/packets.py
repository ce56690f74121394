"""Indexes a video's packets, which needs no decoding and finds a file that was cut or joined."""

import math
import re
import struct
from array import array
from dataclasses import dataclass
from itertools import islice, pairwise

import av
import numpy as np
from numpy.typing import NDArray

from foveal.mm.video.demuxer import JOINABLE, Demuxer, find_videos
from foveal.mm.video.limits import MAX_FRAMES, damaged, invalid, too_long
from foveal.mm.video.timeline import Seconds

_JUMP_SECONDS = 10  # past which FFmpeg too takes a gap for a jump of the clock
_MAX_HOLD_SECONDS = 600  # past which a gap is a jump, whatever follows it
_MAX_MISSING_SECONDS = 1  # between the last packet and the length that the header states
_DEFAULT_FPS = 25  # as FFmpeg assumes
_MAX_TRAILER_BYTES = 65536  # or a tenth of the file, for an index after the last packet
_VIDEO_PES_HEADER = re.compile(rb"\0\0\x01[\xe0-\xef]..[\x80-\x8f][\x80\xc0][\x05\x0a]", re.S)


@dataclass(frozen=True)
class PacketIndex:
    """A video's packets in the order of the file. Times are on the file's own clock."""

    starts: Seconds
    durations: Seconds  # 0 where the file does not say
    is_key: NDArray[np.bool_]
    is_shown: NDArray[np.bool_]  # an edit list may hide a frame that others refer to
    is_ordered_by_decoder: bool  # the file does not say when reordered frames are shown
    segments: list[range]  # one for each recording that was joined into the file
    video_end: float | None  # as stated by a header
    file_end: float | None  # the same, with any sound


def index_packets(demuxer: Demuxer, data: bytes, container: str) -> PacketIndex:
    scan = _Scan(demuxer)
    if not any(scan.is_shown):
        raise damaged()
    is_key = np.array(scan.is_key, bool)
    if container == "gif":  # each frame is drawn over the one before, whatever its flag says
        is_key[1:] = False

    joins: list[int] = []
    video_end = None
    file_end = None
    if container in JOINABLE:
        joins = _find_joins(scan)
        _check_joins(scan, joins, data)
    else:
        file_end = (demuxer.opened.duration or 0) / 1e6
        video_end = _find_video_end(demuxer, file_end)
        _check_complete(scan, file_end, data, container)
    is_untimed_avi = container == "avi" and demuxer.decoder.name in ("h264", "hevc")
    is_ordered_by_decoder = scan.lacks_times or is_untimed_avi
    return PacketIndex(
        starts=np.array(scan.decode_times if is_ordered_by_decoder else scan.starts),
        durations=np.array(scan.durations),
        is_key=is_key,
        is_shown=np.array(scan.is_shown, bool),
        is_ordered_by_decoder=is_ordered_by_decoder,
        segments=[range(*ends) for ends in pairwise([0, *joins, len(is_key)])],
        video_end=video_end,
        file_end=file_end,
    )


class _Scan:
    """What one pass over the packets finds."""

    def __init__(self, demuxer: Demuxer) -> None:
        self.starts = array("d")
        self.decode_times = array("d")
        self.durations = array("d")
        self.is_key = bytearray()
        self.is_shown = bytearray()
        self.corrupt: list[int] = []  # the packets' numbers
        self.lacks_times = False
        self.last_video_offset = 0
        self.first_other_video_offset = math.inf
        # Of the packets of every stream:
        self.end_seconds = 0.0
        self.end_offset = 0

        videos = {stream.index for stream in find_videos(demuxer.opened)}
        self._default_duration = 1 / float(demuxer.stream.guessed_rate or _DEFAULT_FPS)
        for packet in demuxer.packets():
            stamp = packet.dts if packet.pts is None else packet.pts
            end = _seconds(packet, stamp) + _seconds(packet, packet.duration)
            self.end_seconds = max(self.end_seconds, end)
            self.end_offset = max(self.end_offset, (packet.pos or 0) + packet.size)
            if packet.stream.index == demuxer.stream.index:
                self._add(packet)
            elif packet.stream.index in videos and packet.pos:
                self.first_other_video_offset = min(self.first_other_video_offset, packet.pos)

    def _add(self, packet: av.Packet) -> None:
        if len(self.starts) == MAX_FRAMES:
            raise too_long()
        if packet.is_corrupt:
            self.corrupt.append(len(self.starts))
        decode_time = self._find_decode_time(packet)
        self.lacks_times = self.lacks_times or (packet.pts is None and packet.dts is None)
        self.starts.append(decode_time if packet.pts is None else _seconds(packet, packet.pts))
        self.decode_times.append(decode_time)
        self.durations.append(_seconds(packet, packet.duration))
        self.is_key.append(packet.is_keyframe)
        self.is_shown.append(not packet.is_discard)
        self.last_video_offset = packet.pos or self.last_video_offset

    def _find_decode_time(self, packet: av.Packet) -> float:
        """Returns a packet's own time. MPEG's streams may state one only now and then."""
        stamp = packet.pts if packet.dts is None else packet.dts
        if stamp is not None or not self.decode_times:
            return _seconds(packet, stamp)
        return self.decode_times[-1] + (self.durations[-1] or self._default_duration)


def _seconds(packet: av.Packet, ticks: int | None) -> float:
    return (ticks or 0) * float(packet.time_base or 0)


def _find_joins(scan: _Scan) -> list[int]:
    """Returns the packets at which the clock restarts or jumps."""
    steps = np.diff(scan.decode_times)
    is_join = (steps < 0) | (steps > _MAX_HOLD_SECONDS)
    # A shorter gap may be a pause on a screen. But a join also breaks the packets' counter, for
    # which FFmpeg blames one of the two packets before it.
    for number in scan.corrupt:
        suspects = slice(number, number + 2)
        is_join[suspects] |= steps[suspects] > _JUMP_SECONDS
    return [int(number) + 1 for number in np.flatnonzero(is_join)]


def _check_joins(scan: _Scan, joins: list[int], data: bytes) -> None:
    beginnings = {*joins, *np.flatnonzero(scan.is_key).tolist()}
    if any(beginnings.isdisjoint((number + 1, number + 2)) for number in scan.corrupt):
        raise damaged()
    # The last frame has a header of its own, or one for each of its two fields.
    later_headers = islice(_VIDEO_PES_HEADER.finditer(data, scan.last_video_offset), 2, None)
    has_parallel_video = scan.first_other_video_offset < scan.last_video_offset
    if not has_parallel_video and any(later_headers):
        raise invalid(
            "the video is joined from streams with different ids. Send each on its own, or join "
            "them with FFmpeg's concat filter."
        )


def _find_video_end(demuxer: Demuxer, file_end: float) -> float | None:
    stream = demuxer.stream
    if stream.duration and stream.time_base:
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)
    return file_end if len(demuxer.opened.streams) == 1 else None


def _check_complete(scan: _Scan, file_end: float, data: bytes, container: str) -> None:
    """Raises if the packets end before the stated length, unless the last frame is held."""
    if scan.corrupt:
        raise damaged()
    if scan.end_seconds >= file_end - min(_MAX_MISSING_SECONDS, 0.2 * file_end):
        return
    has_all_bytes = 0 < _read_stated_size(data, container) <= len(data)
    was_read_to_end = len(data) - scan.end_offset <= max(_MAX_TRAILER_BYTES, len(data) // 10)
    if not (has_all_bytes and was_read_to_end):
        raise damaged()


def _read_stated_size(data: bytes, container: str) -> float:
    """Returns the size in bytes that a file's header states, or 0."""
    head = data[:4096]
    if container == "avi":
        return 8 + int.from_bytes(head[4:8], "little")
    if container == "flv" and (found := re.search(rb"filesize\0(.{8})", head, re.S)):
        return float(struct.unpack(">d", found[1])[0])
    if container == "asf" and (found := re.search(rb"\xa1\xdc\xab\x8c.{36}(.{8})", head, re.S)):
        return int.from_bytes(found[1], "little")  # in the File Properties Object
    if container == "matroska" and (found := re.search(rb"\x18S\x80g\x01(.{7})", head, re.S)):
        return found.end() + int.from_bytes(found[1])  # the Segment's
    return 0
