"""Prove and time the CUDA path in stages, on random weights, with no download or web library.

    python -m benchmarks.gpu [STAGE ...] [--out FOLDER]
    TRITON_INTERPRET=1 python -m benchmarks.gpu --toy    # proves the script; its times mean nothing

Each stage has its own processes and deadline, and every case's result is written as it ends. So one
run of ten minutes shows each stage's faults, even if one hangs or loses CUDA. The timing needs
about 50 GB of GPU memory. The exit status is 1 if a result is wrong, not if it is slow.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import traceback
from itertools import islice
from pathlib import Path

from benchmarks.gpu import versions

DEADLINES = {  # seconds
    "kernels": 80,
    "eager": 50,
    "graphs": 55,
    "requests": 55,
    "generic": 35,
    "restart": 55,
    "timing": 130,
    "formats": 130,
}
_MAX_JOBS = 12  # each has a CUDA context of its own


def report(folder: Path | None, **result: object) -> None:
    line = json.dumps(result)
    print(line, flush=True)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "gpu.jsonl").open("a") as file:
            file.write(f"{line}\n")


def run_cases(stage: str, job: int, num_jobs: int, is_toy: bool, folder: Path | None) -> bool:
    """Runs one job's share of a stage's cases. One that raises does not stop the next."""
    from benchmarks.gpu import stages

    has_passed = True
    cases = getattr(stages, stage)(stages.prepare(is_toy))
    for case, run in islice(cases, job, None, num_jobs):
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


def run_stage(stage: str, commands: list[list[str]], deadline: float, folder: Path | None) -> bool:
    """Runs a stage's jobs side by side, and reports how the stage ended."""
    jobs = [subprocess.Popen(command) for command in commands]
    end = time.monotonic() + deadline
    result: dict[str, object] = {"passed": True}
    for job in jobs:
        try:
            status = job.wait(max(0, end - time.monotonic()))
            if status:
                result = {"passed": False, "error": f"its process ended with status {status}"}
        except subprocess.TimeoutExpired:
            job.kill()
            job.wait()
            result = {"passed": False, "error": f"it was stopped after {deadline:g} s"}
    report(folder, stage=stage, **result)
    return bool(result["passed"])


def list_commands(stage: str, args: argparse.Namespace) -> list[list[str]]:
    """Returns a command for each job. The kernels' stage has several, as it mostly compiles."""
    command = [sys.executable, "-m", "benchmarks.gpu", stage]
    if args.toy:
        command.append("--toy")
    if args.out:
        command += ["--out", str(args.out)]
    num_jobs = min(len(os.sched_getaffinity(0)), _MAX_JOBS) if stage == "kernels" else 1
    return [[*command, "--job", str(job), str(num_jobs)] for job in range(num_jobs)]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__.split("\n")[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(DEADLINES))
    parser.add_argument("--toy", action="store_true", help="tiny sizes, for Triton's interpreter")
    parser.add_argument("--out", type=Path, help="a folder to append gpu.jsonl in")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the deadlines")
    parser.add_argument("--any-versions", action="store_true", help="try untested libraries")
    parser.add_argument("--job", type=int, nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    unknown = set(args.stages) - set(DEADLINES)
    if unknown:
        parser.error(f"there is no stage {unknown.pop()}; use {', '.join(DEADLINES)}")
    if args.job:
        return int(not run_cases(*args.stages, *args.job, args.toy, args.out))
    problems = versions.find_problems()
    if problems and not args.any_versions:
        sys.exit(f"{problems}, or give --any-versions.")

    import torch

    if not (args.toy or torch.cuda.is_available()):
        sys.exit("There is no GPU. To prove the script, set TRITON_INTERPRET=1 and give --toy.")
    results = [
        run_stage(stage, list_commands(stage, args), DEADLINES[stage] * args.patience, args.out)
        for stage in args.stages or DEADLINES
    ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
