"""Times products, and keeps their rates beside the compiled kernels."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from foveal.kernels.cpu.matmul import matmul
from foveal.kernels.cpu.numba_internals import describe_target, hash_sources
from foveal.kernels.cpu.products import Product

Rates = dict[Product, float]  # in operations a second

_NUM_ROUNDS = 5


def measure(runs: Mapping[Product, Callable[[], object]], num_operations: int) -> Rates:
    """Returns each product's best rate. They take turns, since a shared machine's speed drifts."""
    rates = dict.fromkeys(runs, 0.0)
    for _ in range(_NUM_ROUNDS):
        for product, run in runs.items():
            started = time.perf_counter()
            run()
            rates[product] = max(rates[product], num_operations / (time.perf_counter() - started))
    return rates


class RateStore:
    """Maps the name of some work to its products' rates on this CPU, with this many threads.

    Without a writable cache folder, the rates last as long as the process.
    """

    def __init__(self) -> None:
        self.path = _find_path()
        self.rates = self._read()

    def put(self, name: str, rates: Rates) -> None:
        self.rates = self.rates | self._read() | {name: rates}  # another engine may have written
        if not self.path:
            return
        temporary = self.path.with_suffix(f".{os.getpid()}")
        with suppress(OSError):  # a full disk only makes the next start slower
            try:
                temporary.write_text(json.dumps(self.rates, indent=1))
                temporary.replace(self.path)
            finally:
                temporary.unlink(missing_ok=True)

    def _read(self) -> dict[str, Rates]:
        """Returns the stored rates, or none if the file is missing or damaged."""
        if not self.path:
            return {}
        try:
            return {
                name: {Product(product): float(rate) for product, rate in rates.items()}
                for name, rates in json.loads(self.path.read_bytes()).items()
            }
        except (OSError, ValueError, TypeError, AttributeError):
            return {}


def _find_path() -> Path | None:
    """Returns a file whose name covers all that the rates depend on, as a folder may be shared."""
    folder = matmul.stats.cache_path
    if not folder:
        return None
    machine = (describe_target(), torch.get_num_threads(), torch.__version__, hash_sources())
    return Path(folder, f"rates-{hashlib.sha256(repr(machine).encode()).hexdigest()[:16]}.json")
