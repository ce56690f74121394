"""Race `foveal convert` against Docling's own pipeline, both with granite-docling-258M.

    python -m venv /tmp/peer && /tmp/peer/bin/pip install docling accelerate
    python -m benchmarks.convert /tmp/peer/bin/python PDF... [--docling-dtypes float32 bfloat16]

Each run is a whole command, with its start. Docling's time without its start is given too. Each
output's coverage of the text layers shows that the two did the same work.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from foveal.cli.convert.coverage import Regions, check_page
from foveal.mm.pdf import PdfReader
from foveal.mm.pdf_text import TextLayer, TextLine

_MAX_PIXELS = 10**8


def read_layers(paths: list[str]) -> TextLayer:
    lines: list[TextLine] = []
    for path in paths:
        reader = PdfReader(Path(path).read_bytes(), _MAX_PIXELS)
        for page in range(1, reader.count_pages() + 1):
            lines += reader.read_text(page).lines
    return TextLayer(tuple(lines))


def run(command: list[str], output: Path, layer: TextLayer) -> tuple[dict[str, float], str]:
    """Returns a command's figures, and what it printed."""
    started = time.perf_counter()
    printed = subprocess.check_output(command, text=True)
    seconds = time.perf_counter() - started
    coverage = check_page(output.read_text(), Regions(), layer).coverage or 0
    output.unlink()
    return {"seconds": round(seconds, 1), "coverage": round(coverage, 3)}, printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="of an environment that has docling")
    parser.add_argument("pdfs", nargs="+")
    parser.add_argument("--docling-dtypes", nargs="+", default=["float32", "bfloat16"])
    args = parser.parse_args()
    layer = read_layers(args.pdfs)
    script = str(Path(__file__).with_name("in_docling.py"))
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output.md")
        command = [sys.executable, "-m", "foveal", "convert", *args.pdfs, "-o", str(output)]
        ours, _ = run(command, output, layer)
        print(json.dumps({"foveal": ours}), flush=True)
        for dtype in args.docling_dtypes:
            theirs, printed = run(
                [args.python, script, dtype, str(output), *args.pdfs], output, layer
            )
            theirs["seconds_after_its_start"] = round(float(printed.split()[-1]), 1)
            theirs["times_foveals"] = round(theirs["seconds"] / ours["seconds"], 2)
            print(json.dumps({f"docling in {dtype}": theirs}), flush=True)


if __name__ == "__main__":
    main()
