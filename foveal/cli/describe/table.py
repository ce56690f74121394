"""Writes a run's results as a CSV file that spreadsheets open rightly."""

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from foveal.cli.batch.inputs import identity
from foveal.cli.batch.journal import Row
from foveal.cli.describe.results import Key
from foveal.cli.files import FORMULA, as_cell, check_writable, replacing
from foveal.errors import ConfigError

_FIXED_COLUMNS = ("source", "page", "finish_reason", "error")


@dataclass
class _Outcomes:
    """Which items of a table have an answer, and which have failed."""

    answered: set[Key] = field(default_factory=set)
    failed: set[Key] = field(default_factory=set)

    def add(self, source: str, page: int | None, is_failed: bool) -> None:
        outcomes = self.failed if is_failed else self.answered
        # A name that is not UTF-8 is compared as the table spells it.
        spelled = source.encode(errors="backslashreplace").decode()
        outcomes.add((identity(spelled), page))


class Table:
    """The rows of --csv. A run that went wrong never costs an earlier table an answer."""

    def __init__(self, path: str, sources: Sequence[str], schema: dict[str, Any] | None) -> None:
        check_writable(path, "--csv")
        has_content = os.path.exists(path) and os.path.getsize(path) > 0
        if has_content and not path.lower().endswith(".csv") and not _read_outcomes(path):
            raise ConfigError(f"--csv {path} is not a table of results; give another file.")
        self.path = path
        self._schema = schema
        self._order = {identity(source): number for number, source in enumerate(sources)}
        self._rows: dict[tuple[int, int], Row] = {}
        self._outcomes = _Outcomes()

    def add(self, file: str, result: Row, is_outdated: bool = False) -> None:
        """Takes a row of the results, whose source has the identity `file`.

        A later row for the same item replaces it. An outdated one is not shown.
        """
        page = result.get("page")
        self._outcomes.add(result["source"], page, is_failed="error" in result)
        if is_outdated:
            return
        row = {name: result.get(name) for name in _FIXED_COLUMNS}
        if "text" in result:
            row |= self._read_answer(result["text"])
        for choice, probability in result.get("probabilities", {}).items():
            row[f"probability.{choice}"] = round(probability, 6)
        if "confidence" in result:
            row["confidence"] = round(result["confidence"], 6)
        number = self._order.setdefault(file, len(self._order))
        self._rows[number, page or 0] = row

    def save(self, is_finished: bool, has_new_answers: bool) -> str | None:
        """Writes the table, and returns its path, or None if nothing was worth writing.

        It goes to NAME.partial.csv if it would replace answers that this run failed to get.
        """
        if not (is_finished or has_new_answers or (self._rows and not os.path.exists(self.path))):
            return None
        path = self.path
        number = 0
        while self._would_lose_answers(path, is_finished):
            if not has_new_answers:
                return None
            number += 1
            stem, suffix = os.path.splitext(self.path)
            path = f"{stem}.partial-{number}{suffix}" if number > 1 else f"{stem}.partial{suffix}"
        self._write(path)
        return path

    def _would_lose_answers(self, path: str, is_finished: bool) -> bool:
        if not os.path.exists(path) or (is_finished and not self._outcomes.failed):
            return False
        earlier = _read_outcomes(path)
        if earlier is None:
            return True
        if is_finished and self._outcomes.answered and self._outcomes.failed <= earlier.failed:
            return False  # what it lacks was left out on purpose
        return not earlier.answered <= self._outcomes.answered

    def _write(self, path: str) -> None:
        rows = [row for _, row in sorted(self._rows.items())]
        first = ["source", "page"] if any(row["page"] for row in rows) else ["source"]
        columns = [*first, *self._answer_columns(rows), "finish_reason", "error"]
        # Excel needs the byte order mark to read UTF-8.
        with replacing(path, "--csv", "utf-8-sig") as file:
            writer = csv.writer(file)
            writer.writerow(map(as_cell, columns))
            writer.writerows([as_cell(row.get(name)) for name in columns] for row in rows)

    def _read_answer(self, text: str) -> Row:
        try:
            answer = None if self._schema is None else json.loads(text)
        except ValueError:  # a stop string cut it
            answer = None
        return dict(_flattened(answer)) if isinstance(answer, dict) else {"text": text}

    def _answer_columns(self, rows: list[Row]) -> list[str]:
        """Lists the schema's fields in its order, and then any others that the answers have."""
        found = list(dict.fromkeys(name for row in rows for name in row))
        properties = (self._schema or {}).get("properties") or {}
        if not (properties or rows):
            return ["text"]
        listed = []
        for name in map(_column, properties):
            nested = [column for column in found if column.startswith(f"{name}.")]
            listed += nested or [name]
        columns = dict.fromkeys(listed + found)
        return [name for name in columns if name not in _FIXED_COLUMNS]


def _read_outcomes(path: str) -> _Outcomes | None:
    """Reads an earlier table. Returns None for one that has been saved in another form."""
    outcomes = _Outcomes()
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file, restval="")
            if "source" not in (reader.fieldnames or ["source"]):
                return None
            for row in reader:
                source = re.sub(f"^'(?={FORMULA})", "", row["source"])
                page = int(row["page"]) if row.get("page") else None
                outcomes.add(source, page, is_failed=bool(row["error"]))
    except (OSError, ValueError, KeyError, csv.Error):
        return None
    return outcomes


def _column(name: str) -> str:
    return f"answer.{name}" if name in _FIXED_COLUMNS else name


def _flattened(fields: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        name = _column(prefix + key)
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{name}.")
        elif value is not None:
            yield name, value
