"""Writes a run's results as a CSV file that spreadsheets open rightly."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from foveal.cli.batch.inputs import identity
from foveal.cli.batch.journal import Row
from foveal.cli.files import check_writable, replacing

_OWN_COLUMNS = ("source", "page", "finish_reason", "error")


class Table:
    def __init__(self, path: str, sources: Sequence[str], schema: dict[str, Any] | None) -> None:
        check_writable(path, "--csv")
        self._path, self._schema = path, schema
        self._order = {identity(source): number for number, source in enumerate(sources)}
        self._rows: dict[tuple[int, int], Row] = {}

    def add(self, result: Row) -> None:
        """Takes a row of the results. A later one for the same item replaces it."""
        row = {name: result.get(name) for name in _OWN_COLUMNS}
        if "text" in result:
            row |= self._read_answer(result["text"])
        number = self._order.setdefault(identity(result["source"]), len(self._order))
        self._rows[number, result.get("page", 0)] = row

    def write(self) -> None:
        rows = [row for _, row in sorted(self._rows.items())]
        first = ["source", *["page"] * any(row["page"] for row in rows)]
        columns = [*first, *self._answer_columns(rows), "finish_reason", "error"]
        # Excel needs the byte order mark to read UTF-8.
        with replacing(self._path, "--csv", "utf-8-sig") as file:
            writer = csv.writer(file)
            writer.writerow(map(_cell, columns))
            writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)

    def _read_answer(self, text: str) -> Row:
        try:
            answer = None if self._schema is None else json.loads(text)
        except ValueError:  # a stop string cut it
            answer = None
        return dict(_flattened(answer)) if isinstance(answer, dict) else {"text": text}

    def _answer_columns(self, rows: list[Row]) -> list[str]:
        """Lists the schema's fields in its order, and then any others that the answers have."""
        found = list(dict.fromkeys(name for row in rows for name in row))
        listed = map(_column, (self._schema or {}).get("properties") or ["text"] * (not rows))
        parts = ([n for n in found if n.startswith(f"{name}.")] or [name] for name in listed)
        columns = dict.fromkeys([*(name for some in parts for name in some), *found])
        return [name for name in columns if name not in _OWN_COLUMNS]


def _column(field: str) -> str:
    return f"answer.{field}" if field in _OWN_COLUMNS else field


def _flattened(fields: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field, value in fields.items():
        name = _column(prefix + field)
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{name}.")
        elif value is not None:
            yield name, value


def _cell(value: object) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str):
        return f"'{value}" if re.match(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]", value) else value
    return "" if value is None else json.dumps(value, ensure_ascii=False)
