"""Keeps compiled kernels on disk with a checksum, and compiles again whatever is damaged.

Numba's own cache raises on a torn file, and would run damaged machine code.
"""

import hashlib
import pickle
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import IndexDataCacheFile


class _CheckedFiles(IndexDataCacheFile):
    def save(self, key: Any, data: Any) -> None:
        entry = self._dump((key, data))
        with suppress(OSError):  # a full disk only makes the next start slower
            super().save(key, (hashlib.sha256(entry).digest(), entry))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # a damaged pickle can raise anything
            digest, entry = super().load(key)
            if digest == hashlib.sha256(entry).digest():
                saved_key, data = pickle.loads(entry)
                return data if saved_key == key else None
        return None

    def _load_index(self) -> dict[Any, str]:
        """Returns each signature's file name, or none of them if the index is damaged."""
        with suppress(Exception):
            index: dict[Any, str] = super()._load_index()
            if set(index.values()) <= {self._data_name(i + 1) for i in range(len(index))}:
                return index
        return {}


@cache
def _stamp() -> bytes:
    """Covers all the kernels' source. Numba looks only at a kernel's file, and not its helpers'."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


def enable(dispatcher: Any) -> None:
    """Caches a jitted function's machine code, if any folder is writable."""
    with suppress(RuntimeError):
        dispatcher.enable_caching()
        dispatcher._cache._cache_file.__class__ = _CheckedFiles
        dispatcher._cache._cache_file._source_stamp = _stamp()
