"""Writes small videos whose frames can be told apart."""

import io

import av
import numpy as np
from PIL import Image

from foveal.mm.video.limits import FrameLimits
from foveal.mm.video.reader import open_video

NO_LIMITS = FrameLimits(max_pixels=10**9, reserved_pixels=10**9)


def opened(data):
    return open_video(data, NO_LIMITS)


def numbered(number, size=(64, 48)):
    return Image.new("RGB", size, (6 * number + 10,) * 3)


def number_on(image):
    middle = np.asarray(image)[image.height // 2, image.width // 2]
    return round((middle.mean() - 10) / 6)


def numbers_in(reader):
    return [number_on(reader.read(index)) for index in range(reader.facts.num_frames)]


def write(
    images,
    kind="mp4",
    codec="libx264",
    *,
    stamps=None,
    last_tenths=None,
    sound_seconds=0,
    skip=0,
    pix_fmt="yuv420p",
    options=None,
    muxer_options=None,
    prepare=None,
):
    """Ten images a second, unless `stamps` gives their tenths. It loses `skip` packets."""
    stamps = stamps or range(len(images))
    file = io.BytesIO()
    with av.open(file, "w", format=kind, options=muxer_options) as container:
        stream = container.add_stream(codec, rate=10, options=options)
        stream.width, stream.height = images[0].size
        stream.pix_fmt = pix_fmt
        stream.gop_size = 7
        if prepare:
            prepare(stream)
        sound = container.add_stream("aac", rate=8000, layout="mono") if sound_seconds else None

        packets = []
        for image, stamp in zip(images, stamps, strict=True):
            layout = "rgba" if image.mode == "RGBA" else "rgb24"
            frame = av.VideoFrame.from_ndarray(np.asarray(image), format=layout)
            frame.pts = stamp
            packets += stream.encode(frame)
        packets += stream.encode()
        if last_tenths:
            packets[-1].duration = last_tenths
        container.mux(packets[skip:])

        if sound:
            samples = np.zeros((1, 8000 * sound_seconds), np.float32)
            silence = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
            silence.sample_rate = 8000
            silence.pts = 0
            container.mux([*sound.encode(silence), *sound.encode()])
    return file.getvalue()


def counting(numbers, kind="mp4", codec="libx264", size=(64, 48), **options):
    return write([numbered(number, size) for number in numbers], kind, codec, **options)
