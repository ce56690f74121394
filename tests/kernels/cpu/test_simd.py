import os
import platform
import subprocess
import sys

import pytest

CONVERT = """
import numba
import numpy as np
from foveal.kernels.cpu.simd import LANES, as_element, load, store

@numba.njit
def convert(halves, widened, floats, rounded):
    for i in range(0, len(halves), LANES):
        store(widened, i, load(halves, i))
    for i in range(len(floats)):
        rounded[i] = as_element(rounded, floats[i])

def assert_same_bits(ours, theirs):
    assert (np.isnan(ours) == np.isnan(theirs)).all()
    assert ours[~np.isnan(ours)].tobytes() == theirs[~np.isnan(theirs)].tobytes()

np.seterr(all="ignore")
halves = np.arange(2**16).astype(np.uint16)
exact = halves.view(np.float16).astype(np.float32)
ties = np.append((exact[:-1] + exact[1:]) / 2, np.float32([65520, -65520]))
noise = np.random.default_rng(0).integers(0, 2**32, 10**5, np.uint32).view(np.float32)
floats = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), noise])
widened, rounded = np.empty_like(exact), np.empty(len(floats), np.uint16)
convert(halves, widened, floats, rounded)
assert_same_bits(widened, exact)
assert_same_bits(rounded.view(np.float16), floats.astype(np.float16))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="F16C is an x86 extension")
def test_float16_is_converted_as_numpy_does_on_a_cpu_without_f16c():
    env = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    done = subprocess.run([sys.executable, "-c", CONVERT], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
