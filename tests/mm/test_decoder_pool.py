import signal
import threading
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
from PIL import Image

from foveal import RequestError, UnavailableError
from foveal.mm.decode import decode
from foveal.mm.decoder_pool import DecoderPool
from foveal.protocol.chat import MediaFile
from foveal.utils.process import ChildProcess
from tests.helpers import document, encoded, picture

PNG = MediaFile.of(encoded(picture()))


def crash(process):
    process.send_signal(signal.SIGSEGV)
    with suppress(psutil.NoSuchProcess):
        process.resume()


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_decoder_that_dies_or_hangs_costs_one_image(fault):
    before = set(psutil.Process().children())
    with closing(DecoderPool(10**6, timeout=60 if fault == "crash" else 4)) as pool:
        pool.decode(PNG)
        (child,) = set(psutil.Process().children()) - before
        child.suspend()
        if fault == "crash":
            threading.Timer(1, crash, [child]).start()
        with pytest.raises(RequestError, match="PNG decoder crashed"):
            pool.decode(PNG)
        assert np.array_equal(pool.decode(PNG), picture())
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def pool():
    with closing(DecoderPool(10**9)) as opened:
        yield opened


def start_child(pool):
    before = set(psutil.Process().children())
    pool.decode(PNG)
    (child,) = set(psutil.Process().children()) - before
    return child


@pytest.mark.parametrize(
    ("kind", "options"), [("PNG", {}), ("JPEG", {"progressive": True}), ("WEBP", {"method": 0})]
)
@pytest.mark.parametrize("room", [2**24, 5 * 4000**2])
def test_a_decoder_that_runs_out_of_memory_does_not_blame_the_file(pool, kind, options, room):
    file = MediaFile.of(encoded(Image.new("RGB", (4000, 4000)), kind, **options))
    child = start_child(pool)
    child.rlimit(psutil.RLIMIT_AS, (child.memory_info().vms + room,) * 2)
    with pytest.raises(UnavailableError, match="out of memory"):
        pool.decode(file)
    assert pool.decode(file).shape == (4000, 4000, 3)


def test_nor_does_one_that_the_kernel_kills(pool):
    child = start_child(pool)
    child.suspend()
    threading.Timer(1, child.kill).start()
    with pytest.raises(UnavailableError, match="out of memory"):
        pool.decode(PNG)


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_a_document_is_sent_once_for_all_its_pages(pool, monkeypatch, kind):
    ballast = bytes(30_000_000) * (kind == "TIFF")
    files = [
        MediaFile.of(
            document([picture(first + i, (90, 60 + i % 2)) for i in range(5)], kind) + ballast
        )
        for first in (0, 10)
    ]
    sent, send = [], ChildProcess.send
    monkeypatch.setattr(ChildProcess, "send", lambda *args: (sent.extend(args[1]), send(*args)))
    for page in (3, 1, 1, 5, 2, 4):
        for file in files:
            assert pool.count_pages(file) == 5
            assert pool.estimate_bytes(file, page, None)
            assert np.array_equal(pool.decode(file, page), decode(file.data, 10**9, page))
    assert [sent.count(file.data) for file in files] == [1, 1]


def test_a_scan_inside_a_pdf_is_part_of_the_estimate(pool):
    scan = encoded(Image.new("RGB", (5000, 5000)), "PDF", resolution=1000)
    assert pool.estimate_bytes(MediaFile.of(scan), 1, None) > 3 * 5000**2
