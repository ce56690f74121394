"""Writes the JSONL file of results, and resumes from it. docs/recipes.md defines its format."""

from collections import deque
from collections.abc import Callable, Iterator

from foveal.cli.batch.inputs import STDIN, identity
from foveal.cli.batch.journal import Journal, Row, encode_row
from foveal.errors import ConfigError

FORMAT = 1

Key = tuple[str, int | None]  # a source's identity, and a page


class Results:
    """A results file, which stays locked until it is closed. The path - is standard output."""

    def __init__(
        self,
        path: str,
        asked: Row,
        other_prompt: str | None,
        is_named: Callable[[Key], bool],
        retries_cut: bool,
    ) -> None:
        """Opens the file, and removes a torn last line and the errors that will be retried.

        If its answers have the `other_prompt`, that takes the place of the one in `asked`.
        """
        self.path, self.asked = path, asked
        self.done: dict[Key, int] = {}  # where each answered row begins
        self.cut: dict[Key, Row] = {}  # the answers to be replaced
        self._journal = Journal(path, "a describe-image result", self._is_result)
        for offset, row in self._tidy(is_named):
            if "error" in row:
                continue
            if other_prompt and row["asked"].get("prompt") == other_prompt:
                self.asked = asked | {"prompt": other_prompt}
            other_prompt = None
            self._check(row)
            if retries_cut and _is_cut(row) and is_named(_key(row)):
                self.cut[_key(row)] = row
            else:
                self.done[_key(row)] = offset

    def rows(self) -> Iterator[Row]:
        return self._journal.rows()

    def add(self, row: Row) -> None:
        self._journal.add(encode_row(row | {"asked": self.asked, "format": FORMAT}))

    def text_of(self, key: Key) -> str:
        return str(self._journal.row_at(self.done[key])["text"])

    def close(self) -> None:
        if self.cut:
            deque(self._tidy(lambda _: False), maxlen=0)
        self._journal.close()

    def _tidy(self, is_retried: Callable[[Key], bool]) -> Iterator[tuple[int, Row]]:
        """A cut answer goes only once its successor is in the file, so a kill loses neither."""
        last = {_key(row): index for index, row in enumerate(self.rows()) if "error" not in row}

        def is_kept(index: int, row: Row) -> bool:
            if "error" in row:
                return not is_retried(_key(row))
            return not _is_cut(row) or last[_key(row)] == index

        return self._journal.resume(is_kept)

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
        for name in {**self.asked, **row["asked"]}:
            then, now = row["asked"].get(name), self.asked.get(name)
            if then != now and not (name == "model" and identity(str(then)) == identity(str(now))):
                raise ConfigError(
                    f"--output {self.path} holds answers made with another {name} ({then!r:.80}, "
                    f"not {now!r:.80}); use that again, or give another file."
                )


def _key(row: Row) -> Key:
    return identity(row["source"]), row.get("page")


def _is_cut(row: Row) -> bool:
    """Standard input differs on each run, so its answers are never replaced."""
    return row.get("finish_reason") == "length" and row["source"] != STDIN
