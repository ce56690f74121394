"""What a rerun of convert does to the file that is already there."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from foveal.cli.convert.outputs import Document, save
from foveal.cli.convert.store import PageStore


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(text, pages, source="same", is_whole=True, is_named=False):
    """Saves a text as a run would. `pages` has a letter for each page that is whole."""
    document = Document(
        pieces=[text],
        sources=[".source"],
        inputs=[source],
        pages=list(pages),
        figures="",
        is_whole=is_whole,
        has_text=True,
        has_stored_pages=False,
    )
    with closing(PageStore(Path(".pages.jsonl"), asked=None)) as store:
        return save(document, Path("a.md"), store, is_named)


def files():
    return {path.name: path.read_text() for path in Path().glob("a.*")}


def test_an_untouched_output_follows_new_options():
    run("first", "ab")
    assert run("second", "cd") is None
    assert files() == {"a.md": "second"}


def test_corrections_outlast_new_options_and_are_mentioned_once():
    run("first", "ab")
    Path("a.md").write_text("corrected")
    assert "a.md.new" in run("second", "cd")
    assert run("second", "cd") is None
    assert files() == {"a.md": "corrected", "a.md.new": "second"}


def test_an_edited_copy_beside_the_output_is_kept_too():
    run("first", "a")
    Path("a.md").write_text("corrected")
    run("second", "b")
    Path("a.md.new").write_text("second, corrected")
    assert "a.md.new2" in run("third", "c")
    assert files() == {"a.md": "corrected", "a.md.new": "second, corrected", "a.md.new2": "third"}


def test_no_backup_replaces_another():
    run("first", "a")
    for source in "bc":
        Path("a.md").write_text(f"corrected before {source}")
        run(source, source, source=source)
    assert files() == {
        "a.md": "c",
        "a.md.old": "corrected before b",
        "a.md.old2": "corrected before c",
    }


@pytest.mark.parametrize("is_named", [False, True])
def test_an_output_with_failures_gives_way_only_to_one_that_has_all_its_pages(is_named):
    run("one page", "a", is_whole=False, is_named=is_named)
    assert run("two pages", "ab", is_whole=False, is_named=is_named) is None
    assert "a.md.new" in run("another page", "c", is_whole=False, is_named=is_named)
    assert files() == {"a.md": "two pages", "a.md.new": "another page"}


def test_a_failed_page_that_was_typed_in_by_hand_is_kept():
    run("[Not converted in full: b]", "a", is_whole=False)
    Path("a.md").write_text("typed in")
    run("[Not converted in full: b]", "a", is_whole=False)
    assert files() == {"a.md": "typed in"}
    run("whole", "ab")
    assert files() == {"a.md": "typed in", "a.md.new": "whole"}


def test_a_changed_input_that_fails_leaves_the_good_output():
    run("good", "ab")
    run("half", "c", source="changed", is_whole=False)
    assert files() == {"a.md": "good", "a.md.new": "half"}
    run("whole", "cd", source="changed")
    assert files() == {"a.md": "whole"}


@pytest.mark.parametrize(
    ("text", "source_time", "expected"),
    [
        ("old", 1, {"a.md": "old", "a.md.new": "new"}),
        ("old", 3, {"a.md": "new", "a.md.old": "old"}),
        ("[Not converted in full]", 1, {"a.md": "new", "a.md.old": "[Not converted in full]"}),
    ],
)
def test_an_output_without_a_record_is_never_lost(text, source_time, expected):
    Path("a.md").write_text(text)
    Path(".source").touch()
    os.utime("a.md", (2, 2))
    os.utime(".source", (source_time, source_time))
    assert run("new", "a")
    assert files() == expected
