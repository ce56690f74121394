"""Counts what a search of folders leaves out, so that a run can say so."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from foveal.cli.terminal import escaped

_MAX_KINDS = 8


class Skipped:
    """The files and folders that a search passed over, by kind."""

    def __init__(self) -> None:
        self._kinds: dict[str, str] = {}  # by real path

    def add(self, path: str | Path, kind: str) -> None:
        """Notes one file or folder. `kind` is a singular noun, such as "video"."""
        self._kinds[os.path.realpath(path)] = kind

    def describe(self, used_files: Iterable[str | Path | None]) -> str:
        """Returns a sentence with the counts, or "" if nothing was skipped.

        `used_files` are the run's sources and outputs, which are not counted.
        """
        used_paths = {os.path.realpath(path) for path in used_files if path}
        counts: Counter[str] = Counter()
        examples: dict[str, str] = {}
        for path, kind in self._kinds.items():
            if path not in used_paths:
                counts[kind] += 1
                examples.setdefault(kind, os.path.basename(path))
        if not counts:
            return ""
        commonest = counts.most_common(_MAX_KINDS)
        parts = [_describe_kind(kind, count, examples[kind]) for kind, count in commonest]
        num_others = counts.total() - sum(count for _, count in commonest)
        if num_others:
            parts.append(f"{num_others:,} more")
        return escaped(f"{counts.total():,} skipped: {', '.join(parts)}.")


def _describe_kind(kind: str, count: int, example: str) -> str:
    if count == 1:
        return f"1 {kind} ({example})"
    return f"{count:,} {kind}s ({example}, ...)"
