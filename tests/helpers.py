"""Builders for pictures and messages."""

import base64
import io
import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "samples"


def matrix(values, quick):
    """Parameters, of which `make test` takes the `quick` ones and `make test-slow` the rest."""
    assert set(quick) <= set(values)
    return [pytest.param(v, marks=() if v in quick else pytest.mark.slow) for v in values]


def picture(seed=0, size=(90, 60)):
    """Smooth colour, unlike under every turn and mirror."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image(source, detail="auto"):
    if isinstance(source, Image.Image):
        source = encoded(source)
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def document(pictures, kind="PDF"):
    """A page for each picture."""
    first, *rest = (picture.copy() for picture in pictures)  # Pillow leaves its options on them
    return encoded(first, kind, save_all=True, append_images=rest)


def locked(pdf):
    """The PDF, asking for a password."""
    hashes = b"/O <%s> /U <%s>" % (b"ab" * 32, b"cd" * 32)
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 %s >> /ID [<00><00>] /Root" % hashes
    return pdf.replace(b"/Root", lock)


def file(data):
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": data_url(data)}}


def say(role, *parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "content": content}


def ask(*parts):
    return [say("user", *parts)]


def copy_with(folder, target, file, **changes):
    """A copy of a checkpoint with some entries of one JSON file changed."""
    shutil.copytree(folder, target)
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | changes))
    return target


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def pdf_of(*objects):
    """A PDF of these objects, numbered from 1. The first is its catalog."""
    body, offsets = b"%PDF-1.7\n", []
    for number, text in enumerate(objects, 1):
        offsets.append(len(body))
        body += f"{number} 0 obj\n{text}\nendobj\n".encode("latin-1")
    table = "".join(f"{offset:010} 00000 n \n" for offset in offsets)
    size = len(objects) + 1
    trailer = f"trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF"
    return body + f"xref\n0 {size}\n0000000000 65535 f \n{table}{trailer}".encode()


def pdf_stream(content, entries=""):
    return f"<< /Length {len(content)} {entries} >>\nstream\n{content}\nendstream"


HELVETICA = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"


def text_pdf(*texts):
    """A page for each text."""
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(texts)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>"]
    objects += [f"<< /Type /Pages /Count {len(texts)} /Kids [{kids}] /MediaBox [0 0 200 100] >>"]
    for text in texts:
        objects += [f"<< /Type /Page /Parent 2 0 R /Contents {len(objects) + 2} 0 R {HELVETICA} >>"]
        objects += [pdf_stream(f"BT /F 12 Tf 10 50 Td ({text}) Tj ET")]
    return pdf_of(*objects)


def video(count, kind="mp4", codec="libx264", stamps=None, draw=picture, rotation=0, **options):
    """`draw(n)` for each frame, at ten a second unless `stamps` gives their tenths."""
    import av

    with tempfile.NamedTemporaryFile() as file:
        with av.open(file.name, "w", format=kind, options=options) as container:
            stream = container.add_stream(codec, rate=10)
            stream.width, stream.height = draw(0).size
            stream.gop_size = 7
            if rotation:
                stream.set_display_rotation(rotation)
            for number, stamp in enumerate(stamps or range(count)):
                frame = av.VideoFrame.from_image(draw(number))
                frame.pts = stamp
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return file.read()


def video_part(data):
    return {"type": "video_url", "video_url": {"url": data_url(data)}}
