"""Opens a container with FFmpeg, and decodes runs of its video's packets."""

import errno
import io
from collections.abc import Iterator
from itertools import islice

import av

from foveal.mm.video.limits import FrameLimits, LargerFramesError, damaged, invalid

JOINABLE = ("mpegts", "mpeg")  # their files can be joined end to end, and state no length
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ones drop WebM's alpha


def check_headers(data: bytes, container: str, limits: FrameLimits) -> None:
    """Checks the sizes that a file states, with no decoder allowed.

    Opening a file in the usual way decodes the first frames of all of its streams.
    """
    with _open(data, container, {"codec_whitelist": "none"}) as opened:
        streams = [stream for stream in find_videos(opened) if stream.codec_context]
        num_pixels = sum(stream.width * stream.height for stream in streams)
        if streams and streams[0].width and streams[0].height:
            limits.check(streams[0].width, streams[0].height)
    if num_pixels > limits.reserved_pixels:
        raise LargerFramesError(num_pixels)


def find_videos(opened: av.container.InputContainer) -> list[av.VideoStream]:
    """Returns the video streams, without cover art."""
    cover = av.stream.Disposition.attached_pic
    return [stream for stream in opened.streams.video if not stream.disposition & cover]


class Demuxer:
    """Goes once through a file's packets, which it numbers from 0.

    It skips packets and never seeks: time stamps may repeat, and some containers seek roughly.
    """

    def __init__(self, data: bytes, container: str, limits: FrameLimits) -> None:
        self._limits = limits
        # Decoders pad a frame's sides, and count the padding.
        options = {"max_pixels": str(min(limits.reserved_pixels * 5 // 4, 2**31 - 1))}
        self.opened = _open(data, container, options)
        if not self.opened.streams:  # as in an MP4 that was cut before its index
            raise damaged()
        streams = find_videos(self.opened)
        if not (streams and streams[0].codec_context):
            raise invalid("the file has no video that can be decoded. Send H.264 in MP4.")
        self.stream = streams[0]
        self.decoder = _choose_decoder(self.stream)
        self.decoder.options = options
        self.num_packets_read = 0
        self._video_packets = (p for p in self.packets() if p.stream.index == self.stream.index)

    @property
    def pixel_aspect(self) -> float:
        """The width of a pixel, over its height. A container's word overrules the codec's."""
        codec_aspect = self.decoder.sample_aspect_ratio
        if self.opened.format.name in JOINABLE:  # it may change at a join
            return float(codec_aspect or 1)
        return float(self.stream.sample_aspect_ratio or codec_aspect or 1)

    def close(self) -> None:
        self._video_packets.close()
        self.opened.close()

    def packets(self) -> Iterator[av.Packet]:
        """Yields the packets of every stream, but for empty ones."""
        for packet in self.opened.demux():
            if packet.size:
                yield packet
            elif packet.dts is None and packet.pos is None:
                return  # PyAV's mark of the end, after which it fails on a stream that began late

    def decode(self, start: int, stop: int) -> Iterator[av.VideoFrame]:
        """Yields the frames of these packets, each with its packet's number as its `pts`.

        Frames that refer to packets before `start` are left out.
        """
        if self.decoder.is_open:
            self.decoder.flush_buffers()
        packets = islice(
            self._video_packets, start - self.num_packets_read, stop - self.num_packets_read
        )
        has_begun = False
        for number, packet in enumerate(packets, start):
            self.num_packets_read = number + 1
            packet.pts = number
            packet.dts = number
            try:
                frames = self._decode(packet)
            except av.InvalidDataError:
                if has_begun or packet.is_keyframe:
                    raise
                continue
            for frame in frames:
                has_begun = has_begun or not frame.is_corrupt
                if has_begun:
                    yield frame
        yield from self._decode(None)

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Decodes a packet. A stream may change its size at any of them, whatever its header."""
        had_size = self.decoder.width > 0
        try:
            frames: list[av.VideoFrame] = self.decoder.decode(packet)
        except av.FFmpegError as error:
            limits = self._limits
            # Most decoders forget a size that is past their max_pixels. If no header stated it,
            # as for MPEG-4 in MP4, only the kind of error tells.
            may_be_larger = had_size or error.errno == errno.EINVAL
            if self.decoder.width:
                limits.check(self.decoder.width, self.decoder.height)
            elif may_be_larger and limits.reserved_pixels < limits.max_pixels:
                guess = min(4 * limits.reserved_pixels, limits.max_pixels)
                raise LargerFramesError(guess) from None
            raise
        if any(frame.pts is None for frame in frames):
            raise damaged()
        return frames


def _open(data: bytes, container: str, options: dict[str, str]) -> av.container.InputContainer:
    # With its format named and no protocol allowed, FFmpeg can open nothing but this data.
    return av.open(
        io.BytesIO(data),
        "r",
        format=container,
        options=options,
        container_options={"protocol_whitelist": "none"},
        metadata_errors="ignore",
    )


def _choose_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    name = _ALPHA_DECODERS.get(stream.codec_context.name)
    if name and tags.get("alpha_mode") == "1":
        return av.Codec(name, "r").create("video")
    return stream.codec_context
