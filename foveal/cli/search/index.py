"""The index: an SQLite file of one model's vectors. docs/stored-files.md has its format.

Vectors belong to a file's content and not to its path, so a file that is moved keeps them.
"""

import hashlib
import os
import re
import sqlite3
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from foveal.errors import ConfigError
from foveal.protocol.pooling import Vectors

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"fovs", "big")
_SCHEMA = f"""
    PRAGMA page_size = 32768;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS model (
        name TEXT NOT NULL, probe BLOB NOT NULL, max_image_tokens INTEGER
    );
    CREATE TABLE IF NOT EXISTS files (
        path BLOB PRIMARY KEY, digest BLOB NOT NULL, stamp TEXT, missing_since REAL
    );
    CREATE INDEX IF NOT EXISTS files_by_digest ON files (digest);
    CREATE TABLE IF NOT EXISTS items (
        digest BLOB NOT NULL, page INTEGER, time REAL, vector BLOB NOT NULL
    );
    CREATE UNIQUE INDEX IF NOT EXISTS places ON items (digest, ifnull(page, 0), ifnull(time, -1));
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_VECTOR_TYPE = "<f4"
_ROWS_AT_ONCE = 256  # whose vectors then stay in the CPU's cache
_GRACE_SECONDS = 30 * 86_400  # for a missing file, whose drive may only be unplugged
_BUSY_SECONDS = 60  # that another search may hold the file

# A model is known by its vector of this text, since a server may give any name to any weights.
PROBE_TEXT = "A red bicycle leans on the harbour wall, and the invoice for it is due in May."
_SAME_WEIGHTS = 0.9999  # the least cosine of two such vectors, whatever the models are called
_SAME_MODEL = 0.97  # the least under one name, which allows for rounded weights


class Place(NamedTuple):
    """Where an item is in its file. A photo has neither a page nor a time."""

    page: int | None = None
    time: float | None = None  # in seconds


class FileRecord(NamedTuple):
    digest: bytes  # of its content
    stamp: str | None  # its size and times, once all of its items are there
    missing_since: float | None = None


class ScoredItem(NamedTuple):
    digest: bytes
    place: Place
    score: float


def default_path(model_name: str) -> Path:
    """Returns a model's own index in the user's cache folder, which it creates."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "foveal", "search")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"{folder} cannot be made ({error.strerror}); give --index.") from None
    readable = re.sub(r"[^\w.]+", "-", model_name, flags=re.ASCII)[-60:].strip("-.")
    return folder / f"{readable}-{hashlib.sha256(os.fsencode(model_name)).hexdigest()[:8]}.sqlite"


@contextmanager
def open_index(path: str | Path) -> Iterator["Index"]:
    """Yields the index, which is created if need be. SQLite's errors become ConfigErrors."""
    try:
        absolute = os.path.abspath(path)  # or SQLite would take ":memory:" for no file
        with closing(sqlite3.connect(absolute, _BUSY_SECONDS)) as connection:
            yield Index(connection, str(path))
    except sqlite3.Error as error:
        raise ConfigError(
            f"The index {path} cannot be used ({error}); check its disk, or give another "
            "--index. A damaged index may be deleted, and is then built again."
        ) from None


class Index:
    """Each change is committed at once, so a kill loses only the work that was under way."""

    def __init__(self, connection: sqlite3.Connection, name: str) -> None:
        self._db = connection
        self._name = name
        if not self._read_one("SELECT count(*) FROM sqlite_master"):
            self._db.executescript(_SCHEMA)
        if self._read_one("PRAGMA application_id") != _APPLICATION_ID:
            raise ConfigError(f"{name} is no index of foveal search; give another --index.")
        version = self._read_one("PRAGMA user_version")
        if version != FORMAT:
            raise ConfigError(
                f"The index {name} has format {version}, and this foveal reads format {FORMAT}; "
                "upgrade foveal, or give another --index."
            )

    def use_model(self, name: str, probe: Vectors, max_image_tokens: int | None = None) -> None:
        """Records the model of a new index, and refuses any other. `probe` is PROBE_TEXT's."""
        name = name.encode(errors="replace").decode()
        with self._db:
            self._db.execute(
                "INSERT INTO model SELECT ?, ?, ? WHERE NOT EXISTS (SELECT 1 FROM model)",
                (name, _to_blob(probe), max_image_tokens),
            )
        self._check_model(name, probe)
        if max_image_tokens not in (None, self.max_image_tokens):
            raise ConfigError(
                f"The index {self._name} was made with another --max-image-tokens "
                f"({self.max_image_tokens or 'none'}); leave the flag out, give another --index, "
                "or delete this one."
            )

    @property
    def max_image_tokens(self) -> int | None:
        """The limit of its first run, which holds for good so that its scores can be compared."""
        return cast(int | None, self._read_one("SELECT max_image_tokens FROM model"))

    def _check_model(self, name: str, probe: Vectors) -> None:
        stored_name, blob = self._db.execute("SELECT name, probe FROM model").fetchone()
        stored = np.frombuffer(blob, _VECTOR_TYPE)
        least = _SAME_MODEL if name == stored_name else _SAME_WEIGHTS
        if stored.shape == probe.shape and stored @ probe >= least:
            return
        owner = stored_name if name != stored_name else f"other weights named {name}"
        raise ConfigError(
            f"The index {self._name} holds the vectors of another model, {owner}; use that model, "
            "give another --index, or delete this one."
        )

    def list_files(self) -> dict[str, FileRecord]:
        rows = self._db.execute("SELECT path, digest, stamp, missing_since FROM files")
        return {os.fsdecode(path): FileRecord(*record) for path, *record in rows}

    def put_file(self, path: str, record: FileRecord) -> None:
        row = (os.fsencode(path), *record)
        with self._db:
            self._db.execute("REPLACE INTO files VALUES (?, ?, ?, ?)", row)

    def is_whole(self, digest: bytes) -> bool:
        """Says whether some file with this content has been indexed to its end."""
        query = "SELECT count(stamp) FROM files WHERE digest = ?"
        return bool(self._read_one(query, digest))

    def list_places(self, digest: bytes) -> set[Place]:
        rows = self._db.execute("SELECT page, time FROM items WHERE digest = ?", (digest,))
        return {Place(*row) for row in rows}

    def add_item(self, digest: bytes, place: Place, vector: Vectors) -> None:
        row = (digest, *place, _to_blob(vector))
        with self._db:
            self._db.execute("INSERT OR IGNORE INTO items VALUES (?, ?, ?, ?)", row)

    def tidy(self, missing: Iterable[str], returned: Iterable[str]) -> None:
        """Notes the files that have gone or come back, and forgets those that are long gone.

        It then removes the vectors of any content that no file has.
        """
        now = time.time()
        with self._db:
            for path in map(os.fsencode, returned):
                self._db.execute("UPDATE files SET missing_since = NULL WHERE path = ?", (path,))
            for path in map(os.fsencode, missing):
                self._db.execute(
                    "UPDATE files SET missing_since = ? WHERE path = ? AND missing_since IS NULL",
                    (now, path),
                )
                self._db.execute(
                    "DELETE FROM files WHERE path = ? AND missing_since < ?",
                    (path, now - _GRACE_SECONDS),
                )
            self._db.execute("DELETE FROM items WHERE digest NOT IN (SELECT digest FROM files)")

    def search(self, query: Vectors, digests: Container[bytes], count: int) -> list[ScoredItem]:
        """Returns the items of these contents that are nearest to the query, best first."""
        rows = self._db.execute("SELECT rowid, digest, vector FROM items")
        wanted = (row for row in rows if row[1] in digests)
        row_ids: list[int] = []
        parts = [np.empty(0, np.float32)]
        while batch := list(islice(wanted, _ROWS_AT_ONCE)):
            ids, _, blobs = zip(*batch, strict=True)
            vectors = np.frombuffer(b"".join(blobs), _VECTOR_TYPE).reshape(len(blobs), -1)
            row_ids += ids
            parts.append(np.einsum("ij,j->i", vectors, query))  # BLAS would wake its threads
        scores = np.concatenate(parts)
        best = np.argsort(-scores, kind="stable")[:count]
        items = []
        for i in best:
            items += self._read_item(row_ids[i], float(scores[i]))
        return items

    def _read_item(self, row_id: int, score: float) -> list[ScoredItem]:
        """Returns the item, or none if another search has just removed it."""
        rows = self._db.execute("SELECT digest, page, time FROM items WHERE rowid = ?", (row_id,))
        return [ScoredItem(digest, Place(page, time), score) for digest, page, time in rows]

    def _read_one(self, query: str, *values: object) -> object:
        return self._db.execute(query, values).fetchone()[0]


def _to_blob(vector: Vectors) -> bytes:
    return vector.astype(_VECTOR_TYPE).tobytes()
