"""Writes --report: a line for each page, as JSON or CSV."""

import csv
from pathlib import Path
from typing import Any

from foveal.cli.convert.citations import as_json_line
from foveal.cli.convert.pages import Page
from foveal.cli.files import as_cell, replacing

_MAX_LINE_BYTES = 2**16


def describe_page(source: str, number: int | None, page: Page) -> dict[str, Any]:
    status = "converted"
    if page.fault:
        status = "poor" if page.is_poor else "failed"
    return {
        "source": source,
        "page": number,
        "status": status,
        "coverage": _rounded(page.coverage, 3),
        "lines_added": sum(len(block.text.splitlines()) for block in page.added),
        "mean_logprob": _rounded(page.mean_logprob, 4),
        "tokens": page.num_tokens,
        "seconds": _rounded(page.seconds, 2),
        "error": page.fault,
    }


def write_report(path: Path, rows: list[dict[str, Any]]) -> None:
    if path.suffix.lower() != ".csv":
        with replacing(path, "--report") as file:
            file.writelines(map(as_json_line, rows))
        return
    # Excel needs the byte order mark to read UTF-8.
    with replacing(path, "--report", "utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows(map(as_cell, row.values()) for row in rows)


def is_report(path: Path) -> bool:
    """Says whether a file is empty, or begins as a report does."""
    with path.open("rb") as file:
        first_line = file.readline(_MAX_LINE_BYTES)
    keys = describe_page("", None, Page(""))
    return not first_line or all(key.encode() in first_line for key in keys)


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
