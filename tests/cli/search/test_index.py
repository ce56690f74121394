"""The index's format, and its guard against another model's vectors."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from foveal import ConfigError
from foveal.cli.search.index import FileRecord, Place, open_index
from foveal.cli.search.library import Library
from tests.pooling_models import unit


def vector(*values):
    return unit(np.array(values, np.float32))


@pytest.mark.parametrize(
    ("name", "probe", "owner"),
    [
        ("first", vector(1, 0.1), None),  # with rounded weights
        ("an alias", vector(1, 0), None),
        ("second", vector(1, 0.1), "another model, first"),
        ("first", vector(1, 1), "other weights named first"),
        ("first", vector(1, 0, 0), "other weights named first"),
    ],
)
def test_an_index_takes_only_its_own_models_vectors(tmp_path, name, probe, owner):
    with open_index(tmp_path / "i") as index:
        index.use_model("first", vector(1, 0))
    with open_index(tmp_path / "i") as index:
        if owner:
            with pytest.raises(ConfigError, match=owner):
                index.use_model(name, probe)
        else:
            index.use_model(name, probe)
        index.use_model("first", vector(1, 0))


@pytest.mark.parametrize(
    ("is_ours", "change", "words"),
    [(True, "PRAGMA user_version = 2", "has format 2"), (False, "CREATE TABLE a (b)", "no index")],
)
def test_a_file_of_another_kind_is_left_alone(tmp_path, is_ours, change, words):
    path = tmp_path / "i"
    if is_ours:
        with open_index(path):
            pass
    with closing(sqlite3.connect(path)) as db:
        db.execute(change)
    before = path.read_bytes()
    with pytest.raises(ConfigError, match=words), open_index(path):
        pass
    assert path.read_bytes() == before


def test_a_search_gives_the_nearest_of_the_wanted_items(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((700, 8), np.float32)
    with open_index(tmp_path / "i") as index:
        index._db.execute("PRAGMA synchronous = OFF")
        for page, values in enumerate(vectors, 1):
            index.add_item(b"odd" if page % 2 else b"even", Place(page), values)
        items = index.search(vectors[0], {b"even"}, 5)
    expected = sorted(range(2, 701, 2), key=lambda page: -vectors[page - 1] @ vectors[0])
    assert [item.place.page for item in items] == expected[:5]


def test_only_a_file_that_is_gone_from_a_searched_folder_is_missing(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/.hidden.png").touch()
    names = ["a/gone.png", "a/.hidden.png", "ab/unmounted.png", "a/caf\udce9.png"]
    with open_index(tmp_path / "i") as index:
        for name in names:
            index.put_file(str(tmp_path / name), FileRecord(b"", "stamp"))
        library = Library.compare([], [str(tmp_path / "a")], index.list_files())
    assert set(library.missing) == {str(tmp_path / names[0]), str(tmp_path / names[3])}


def test_a_missing_files_vectors_are_kept_for_thirty_days(tmp_path, monkeypatch):
    def tidy_on(day, missing=(), returned=()):
        monkeypatch.setattr("time.time", lambda: day * 86_400)
        index.tidy(missing, returned)
        return index.list_places(b"content")

    with open_index(tmp_path / "i") as index:
        index.put_file("a", FileRecord(b"content", "stamp"))
        index.add_item(b"content", Place(), vector(1))
        assert tidy_on(1, missing=["a"])
        assert tidy_on(99, returned=["a"])
        assert tidy_on(100, missing=["a"])
        assert tidy_on(129, missing=["a"])
        assert not tidy_on(131, missing=["a"])


def test_an_index_keeps_the_image_size_of_its_first_run(tmp_path):
    with open_index(tmp_path / "i") as index:
        index.use_model("first", vector(1), max_image_tokens=70)
        index.use_model("first", vector(1))
        assert index.max_image_tokens == 70
        with pytest.raises(ConfigError, match=r"another --max-image-tokens \(70\)"):
            index.use_model("first", vector(1), max_image_tokens=280)
