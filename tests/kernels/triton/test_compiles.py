import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import matrix

# The KiB that one program may have, from NVIDIA's CUDA programming guide.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227}
MAX_SPILLED = 16  # bytes: a few addresses, and never a block


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
@pytest.mark.parametrize("capability", matrix(SHARED_MEMORY, quick=[90]))
def test_start_up_compiles_every_kernel_and_each_fits_the_card(capability):
    script = Path(__file__).with_name("compile_triton.py")
    command = [sys.executable, "-P", script, str(capability)]
    report = json.loads(
        subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    )
    assert {key.split()[0] for key in report["built"]} == set(report["defined"])
    too_big = {
        k: v
        for k, v in report["built"].items()
        if v["spilled"] > MAX_SPILLED or v["shared"] > 1024 * SHARED_MEMORY[capability]
    }
    assert not too_big
