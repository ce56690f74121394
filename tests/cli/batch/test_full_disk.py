"""Outputs on a full disk, for which a limit on the size of files stands in."""

import json
import os
import resource
from contextlib import closing, contextmanager

import pytest

from foveal.cli.batch.journal import Journal, encode_row
from foveal.cli.describe.sidecars import Sidecars
from foveal.errors import ConfigError, RequestError

ROWS = [{"n": n, "text": "é" * 100} for n in range(6)]
LINES = [encode_row(row) for row in ROWS]


@contextmanager
def files_limited_to(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def open_journal(path):
    return closing(Journal(str(path), "a row", lambda row: "n" in row))


def test_a_torn_line_goes_without_a_copy_and_a_left_copy_goes_too(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"".join(LINES)[:-9])
    (tmp_path / ".out.new").write_bytes(LINES[0])
    with files_limited_to(0), open_journal(path) as journal:
        kept = [row for _, row in journal.resume(lambda *_: True)]
    assert kept == ROWS[:-1]
    assert path.read_bytes() == b"".join(LINES[:-1])
    assert os.listdir(tmp_path) == ["out"]


def test_rows_are_removed_with_no_room_for_a_copy(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"".join(LINES))
    with open_journal(path) as journal:
        with files_limited_to(3 * len(LINES[0])):
            entries = list(journal.resume(lambda index, _: index not in (0, 1)))
        journal.add(LINES[0])
        assert [journal.row_at(offset) for offset, _ in entries] == ROWS[2:]
    assert [json.loads(line) for line in path.read_bytes().splitlines()] == [*ROWS[2:], ROWS[0]]
    assert os.listdir(tmp_path) == ["out"]


def test_a_row_that_does_not_fit_leaves_no_part_behind(tmp_path):
    with open_journal(tmp_path / "out") as journal:
        journal.add(LINES[0])
        with pytest.raises(ConfigError), files_limited_to(len(LINES[0]) + 50):
            journal.add(LINES[1])
        assert journal.add(LINES[2]) == len(LINES[0])
    assert (tmp_path / "out").read_bytes() == LINES[0] + LINES[2]


def test_a_sidecar_that_does_not_fit_leaves_the_earlier_one_and_nothing_else(tmp_path):
    (tmp_path / "a.txt").write_text("Good.")
    source = str(tmp_path / "a.png")
    with pytest.raises(RequestError), files_limited_to(2):
        Sidecars([source], may_overwrite=True).write(source, None, "A cat.")
    assert os.listdir(tmp_path) == ["a.txt"]
    assert (tmp_path / "a.txt").read_text() == "Good."
