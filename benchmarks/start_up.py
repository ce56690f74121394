"""Time `foveal serve` to its ready line, in turn with a bare transformers script to a loaded model.

python benchmarks/start_up.py [--rounds 5]
"""

import argparse
import statistics
import subprocess
import sys
import time

from foveal import Settings

BARE = """
import sys, torch, transformers
transformers.AutoProcessor.from_pretrained(sys.argv[1])
transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1], dtype=torch.float32)
print("is ready", file=sys.stderr, flush=True)
"""


def seconds_until_ready(*args: str) -> float:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *args], stderr=subprocess.PIPE, text=True) as process:
        if not any("is ready" in line for line in process.stderr):
            sys.exit(f"{args[0]} ended before it was ready.")
        process.terminate()
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    commands = [["-m", "foveal", "serve", args.model, "--port", "0"], ["-c", BARE, args.model]]
    # The first round fills the disk's cache and compiles the kernels.
    _, *rounds = ([seconds_until_ready(*c) for c in commands] for _ in range(args.rounds + 1))
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"foveal {ours:.1f} s, transformers {theirs:.1f} s: {ours / theirs:.2f} times as long")


if __name__ == "__main__":
    main()
