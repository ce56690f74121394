"""Time the stages of foveal search on a folder of many files that are all in its index.

    python -m benchmarks.search [--items 100000]

The files are empty and the vectors random, since neither is read for its meaning. No model runs.
"""

import argparse
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from foveal.cli.batch.inputs import find_sources
from foveal.cli.search.index import open_index
from foveal.cli.search.library import Library

DIMENSIONS = 768
_FILES_IN_A_FOLDER = 200


def make_library(folder: Path, index_path: Path, num_items: int) -> None:
    for number in range(num_items):
        path = folder / str(number // _FILES_IN_A_FOLDER) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with open_index(index_path):
        files = Library.compare(find_sources([str(folder)]), [], {}).stale
    generator = np.random.default_rng(0)
    with closing(sqlite3.connect(index_path)) as db, db:  # in one transaction, unlike a real run
        for file in files:
            digest = generator.bytes(32)
            vector = generator.standard_normal(DIMENSIONS, np.float32).tobytes()
            db.execute(
                "INSERT INTO files VALUES (?, ?, ?, NULL)", (file.path.encode(), digest, file.stamp)
            )
            db.execute("INSERT INTO items VALUES (?, NULL, NULL, ?)", (digest, vector))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=100_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "photos")
        index_path = Path(temporary, "index")
        make_library(folder, index_path, args.items)
        with open_index(index_path) as index:
            start = time.perf_counter()
            sources = find_sources([str(folder)], takes_videos=True)
            library = Library.compare(sources, [str(folder)], index.list_files())
            print(f"Looking for changes: {time.perf_counter() - start:.2f} s")
            start = time.perf_counter()
            items = index.search(np.ones(DIMENSIONS, np.float32), library.sources, 10)
            print(f"Finding the best {len(items)}: {time.perf_counter() - start:.2f} s")
        print(f"The index has {index_path.stat().st_size / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
