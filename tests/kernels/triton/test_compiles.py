"""What the compiler makes of the kernels: that they fit each card, and their inner loops."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT, matrix

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")

# The KiB that one program may have, from NVIDIA's CUDA programming guide. sm_80 gets sm_86's
# blocks, and has more room for them.
SHARED_MEMORY = {75: 64, 86: 99, 89: 99, 90: 227, 100: 227}
MAX_SPILLED = 16  # bytes: a few addresses, and never a block
NUM_MULTIPROCESSORS = 132
SLOW_CONVERSIONS = ("I2F", "F2F")  # an eighth of the other instructions' rate


def compile_for(capability, work):
    command = [sys.executable, "-m", "tests.kernels.triton.compile_triton", str(capability), work]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=env))


@pytest.mark.parametrize("capability", matrix(SHARED_MEMORY, quick=[90]))
def test_start_up_compiles_every_kernel_and_each_fits_the_card(capability):
    report = compile_for(capability, "checks")
    assert {launch["kernel"] for launch in report["launches"]} == set(report["defined"])
    too_big = [
        launch
        for launch in report["launches"]
        if launch["spilled"] > MAX_SPILLED or launch["shared"] > 1024 * SHARED_MEMORY[capability]
    ]
    assert not too_big


@pytest.fixture(scope="module", params=[80, 90])
def loops(request):
    return compile_for(request.param, "loops")


@pytest.mark.slow
@pytest.mark.parametrize("num_rows", [1, 32, 128])
@pytest.mark.parametrize(
    ("name", "most"), [("fp8", 5.5), ("fp8 in blocks", 6), ("int4", 6.5), ("int8", 7.5)]
)
def test_a_packed_product_fills_the_card_and_unpacks_cheaply(loops, name, most, num_rows):
    launch = loops[f"{name} for {num_rows}"]
    loop = launch["loop"]
    block = launch["constants"]
    weights_per_thread = block["COLUMNS"] * block["DEPTH"] / launch["threads"]
    if num_rows == 128 and "HMMA" in loop:  # its many rows are loaded and multiplied here too
        most += 5
    assert 1 < sum(loop.values()) / weights_per_thread < most
    assert not any(instruction in loop for instruction in SLOW_CONVERSIONS)
    # A thread has two outputs. Each has a scale and a zero for a whole block, or none in the loop.
    assert loop.get("LDG", 0) <= (0 if name == "fp8" else 4)
    assert launch["programs"] > 0.95 * NUM_MULTIPROCESSORS


@pytest.mark.parametrize("num_multiprocessors", [58, 108, 132])
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)])
def test_each_of_a_layers_products_fills_the_card(shape, num_multiprocessors):
    from foveal.kernels.triton.tiling import Gpu, Tiling

    tiling = Tiling(Gpu((9, 0), num_multiprocessors), torch.bfloat16)
    for tile in tiling.product_tiles:
        num_programs = shape[0] // tile.columns * tiling.count_product_splits(tile, *shape)
        per_multiprocessor = num_programs / num_multiprocessors
        assert per_multiprocessor > 0.85 * math.ceil(per_multiprocessor)


@pytest.mark.slow
def test_a_cache_of_fp8_is_widened_cheaply(loops):
    plain, narrow = (loops[f"a cache of {name}"]["loop"] for name in ("bfloat16", "fp8"))
    has_fp8 = "HGMMA" in loops["fp8 for 1"]["loop"]
    assert 0 < sum(narrow.values()) < (1.75 if has_fp8 else 2.5) * sum(plain.values())


@pytest.mark.slow
def test_the_tower_does_not_pad_heads_of_72_to_128(loops):
    short, whole = (loops[f"heads of {dim}"] for dim in (72, 128))
    assert short["constants"]["KEYS"] == whole["constants"]["KEYS"]
    assert short["shared"] == pytest.approx(whole["shared"] * 80 / 128, rel=0.01)
