"""Prove and time the CUDA path in stages, on random weights, with no download or web library.

    python -m benchmarks.gpu [STAGE ...] [--out FOLDER]
    TRITON_INTERPRET=1 python -m benchmarks.gpu --toy    # proves the script; its times mean nothing

Each stage has its own process and deadline, and every case's result is written as it ends. So one
run of ten minutes shows each stage's faults, even if one hangs or loses CUDA. The timing needs
about 50 GB of GPU memory. The exit status is 1 if a result is wrong, not if it is slow.
"""

import argparse
import json
import subprocess
import sys
import time
import traceback
from pathlib import Path

DEADLINES = {"kernels": 120, "eager": 70, "graphs": 80, "requests": 90, "timing": 220}  # seconds


def report(folder: Path | None, **result: object) -> None:
    line = json.dumps(result)
    print(line, flush=True)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "gpu.jsonl").open("a") as file:
            print(line, file=file)


def run_cases(stage: str, is_toy: bool, folder: Path | None) -> bool:
    """Runs in the stage's process. A case that raises does not stop the next."""
    from benchmarks.gpu import stages

    has_passed = True
    for case, run in getattr(stages, stage)(stages.prepare(is_toy)):
        started = time.perf_counter()
        try:
            result = {"passed": True} | (run() or {})
        except Exception as error:
            traceback.print_exc()
            result = {"passed": False, "error": repr(error)}
            has_passed = False
        seconds = round(time.perf_counter() - started, 1)
        report(folder, stage=stage, case=case, **result, seconds=seconds)
    return has_passed


def run_stage(stage: str, command: list[str], deadline: float, folder: Path | None) -> bool:
    try:
        status = subprocess.run(command, timeout=deadline).returncode
        error = f"its process ended with status {status}" if status else None
    except subprocess.TimeoutExpired:
        error = f"it was stopped after {deadline:g} s"
    report(folder, stage=stage, passed=not error, **{"error": error} if error else {})
    return not error


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__.split("\n")[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(DEADLINES))
    parser.add_argument("--toy", action="store_true", help="tiny sizes, for Triton's interpreter")
    parser.add_argument("--out", type=Path, help="a folder to append gpu.jsonl in")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the deadlines")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    unknown = set(args.stages) - set(DEADLINES)
    if unknown:
        parser.error(f"there is no stage {unknown.pop()}; use {', '.join(DEADLINES)}")
    if args.child:
        return int(not run_cases(*args.stages, args.toy, args.out))

    import torch

    if not (args.toy or torch.cuda.is_available()):
        sys.exit("There is no GPU. To prove the script, set TRITON_INTERPRET=1 and give --toy.")
    command = [sys.executable, "-m", "benchmarks.gpu", "--child", *["--toy"] * args.toy]
    command += ["--out", str(args.out)] if args.out else []
    results = [
        run_stage(stage, [*command, stage], DEADLINES[stage] * args.patience, args.out)
        for stage in args.stages or DEADLINES
    ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
