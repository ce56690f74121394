"""Writes the JSONL file of results, and resumes from it. docs/recipes.md defines its format."""

import json
from collections.abc import Callable

from foveal.cli.batch.inputs import identity
from foveal.cli.batch.journal import Journal, Row, encode_row
from foveal.errors import ConfigError

FORMAT = 1

Key = tuple[str, int | None]  # a source's identity, and a page


def as_line(row: Row, asked: Row) -> bytes:
    return encode_row(row | {"asked": asked, "format": FORMAT})


class Results:
    """A results file, which stays locked until it is closed. The path - is standard output."""

    def __init__(self, path: str, asked: Row, is_retried: Callable[[Key], bool]) -> None:
        """Opens the file, and removes a torn last line and the errors that will be retried."""
        self.path, self._asked = path, asked
        self.done: dict[Key, int] = {}  # where each answered row begins
        self._journal = Journal(path, "a describe-image result", self._is_result)
        for offset, row in self._journal.resume(
            lambda row: "error" not in row or not is_retried(_key(row))
        ):
            if "error" not in row:
                self._check(row)
                self.done[_key(row)] = offset

    def add(self, row: Row) -> None:
        self._journal.add(as_line(row, self._asked))

    def text_of(self, key: Key) -> str:
        with open(self.path, "rb") as file:
            file.seek(self.done[key])
            return str(json.loads(file.readline())["text"])

    def close(self) -> None:
        self._journal.close()

    def _is_result(self, row: Row) -> bool:
        kinds = {"source": str, "asked": dict, "format": int}
        if not all(isinstance(row.get(name), kind) for name, kind in kinds.items()):
            return False
        if row["format"] > FORMAT:
            raise ConfigError(
                f"--output {self.path} was written by a later foveal; upgrade, or give another "
                "file."
            )
        return isinstance(row.get("page"), int | None) and bool(row.keys() & {"text", "error"})

    def _check(self, row: Row) -> None:
        for name in {**self._asked, **row["asked"]}:
            then, now = row["asked"].get(name), self._asked.get(name)
            if then != now and not (name == "model" and identity(str(then)) == identity(str(now))):
                raise ConfigError(
                    f"--output {self.path} holds answers made with another {name} ({then!r:.80}, "
                    f"not {now!r:.80}); use that again, or give another file."
                )


def _key(row: Row) -> Key:
    return identity(row["source"]), row.get("page")
