import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_MEMORY = 99 * 1024  # the least of any GPU since sm_80


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
@pytest.mark.parametrize("capability", [80, 90])
def test_start_up_compiles_every_kernel_and_none_spills(capability):
    script = Path(__file__).with_name("compile_triton.py")
    command = [sys.executable, "-P", script, str(capability)]
    report = json.loads(
        subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    )
    assert {key.split()[0] for key in report["built"]} == set(report["defined"])
    too_big = {
        k: v for k, v in report["built"].items() if v["spilled"] or v["shared"] > SHARED_MEMORY
    }
    assert not too_big
