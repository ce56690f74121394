import signal
import threading
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest

from foveal import RequestError
from foveal.mm.decoder_pool import DecoderPool
from tests.helpers import encoded, picture

PNG = encoded(picture())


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
