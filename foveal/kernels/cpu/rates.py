"""Times products, and keeps their rates beside the compiled kernels."""

import fcntl
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import torch

from foveal.kernels.cpu.matmul import matmul
from foveal.kernels.cpu.numba_internals import describe_target, hash_sources
from foveal.kernels.cpu.products import Product

Rates = dict[Product, float]  # in operations a second
Key = TypeVar("Key")

_NUM_ROUNDS = 5


def measure(runs: Mapping[Key, Callable[[], object]], num_operations: int) -> dict[Key, float]:
    """Returns each run's best rate. They take turns, since a shared machine's speed drifts."""
    rates = dict.fromkeys(runs, 0.0)
    for _ in range(_NUM_ROUNDS):
        for key, run in runs.items():
            started = time.perf_counter()
            run()
            rates[key] = max(rates[key], num_operations / (time.perf_counter() - started))
    return rates


class RateStore:
    """Maps the name of some work to its products' rates on this CPU, with this many threads.

    Without a writable cache folder, the rates last as long as the process.
    """

    def __init__(self) -> None:
        self.path = _find_path()
        self.rates = self._read()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Reads the file again, and keeps other processes from timing until the block ends.

        Tensor-parallel ranks then get the same rates. With different products, their routers could
        send one token to different experts.
        """
        with ExitStack() as stack:
            if self.path:
                with suppress(OSError):
                    file = stack.enter_context(self.path.with_suffix(".lock").open("w"))
                    fcntl.flock(file, fcntl.LOCK_EX)
            self.rates |= self._read()
            yield

    def put(self, name: str, rates: Rates) -> None:
        """Stores some work's rates. Call it while `locked`."""
        self.rates[name] = rates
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
            stored = {
                name: {Product(product): float(rate) for product, rate in rates.items()}
                for name, rates in json.loads(self.path.read_bytes()).items()
            }
        except (OSError, ValueError, TypeError, AttributeError):
            return {}
        return {name: rates for name, rates in stored.items() if next(iter(rates.values()), 0) > 0}


def _find_path() -> Path | None:
    """Returns a file whose name covers all that the rates depend on, as a folder may be shared."""
    folder = matmul.stats.cache_path
    if not folder:
        return None
    available = [product for product in Product if product.is_available]
    hardware = (describe_target(), torch.get_num_threads(), available)
    machine = (hardware, torch.__version__, hash_sources())
    return Path(folder, f"rates-{hashlib.sha256(repr(machine).encode()).hexdigest()[:16]}.json")
