"""foveal search as a user runs it. A picture is nearest to itself, whatever the weights."""

import html
import json
import os
import shutil
import sqlite3
import subprocess
import threading
from contextlib import closing

import pytest

from tests.helpers import document, encoded, picture, video, wait_until
from tests.pooling_models import QUERY
from tests.servers import FOVEAL, run_foveal, site


@pytest.fixture
def library(tmp_path):
    folder = tmp_path / "library"
    (folder / "inner").mkdir(parents=True)
    (folder / "a.png").write_bytes(encoded(picture(1)))
    (folder / "inner/b.png").write_bytes(encoded(picture(2)))
    (folder / "scan.tif").write_bytes(document([picture(3), picture(4)], "TIFF"))
    return folder


@pytest.fixture
def search(embedder, tmp_path):
    def run(*args, server=embedder.url):
        place = ["--server", server] if server else []
        env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        return run_foveal("search", *args, *place, env=env, cwd=tmp_path, text=True)

    return run


def places(result):
    rows = map(json.loads, result.stdout.splitlines())
    return [(row["source"], row.get("page", row.get("time"))) for row in rows]


def count_items(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT count(*) FROM items").fetchone()[0]


def test_photos_pages_and_moments_are_found(search, library, tmp_path, embedder_reference):
    scenes = video(60, draw=lambda number: picture(5 + number // 20))
    name = '<b>&"clip.mp4'
    (library / name).write_bytes(scenes)
    (library / "bad.jpg").write_text("<html>")
    (library / "notes.doc").write_text("")
    first = search("a <cat>", "library", "--json", "--html", "sheet.html")
    assert first.returncode == 1
    assert "error: library/bad.jpg: the data is an HTML page" in first.stderr
    assert "1 skipped: 1 .doc file" in first.stderr
    assert "7 added to the index, 1 failed." in first.stderr
    expected = [("library/a.png", None), ("library/inner/b.png", None)]
    expected += [("library/scan.tif", page) for page in (1, 2)]
    expected += [(f"library/{name}", time) for time in (0, 2, 4)]
    assert sorted(places(first), key=expected.index) == expected
    scores = [json.loads(line)["score"] for line in first.stdout.splitlines()]
    assert scores == sorted(scores, reverse=True)
    query = embedder_reference.embed(f"{QUERY}a <cat>")
    cosine = query @ embedder_reference.embed("<|image|>", picture(1))
    assert scores[places(first).index(expected[0])] == pytest.approx(cosine, abs=1e-4)

    sheet = (tmp_path / "sheet.html").read_text()
    assert sheet.count("data:image/jpeg") == 7
    assert "scan.tif#page=2" in sheet
    assert "#t=4.0" in sheet
    assert name not in sheet
    assert "<cat>" not in sheet
    assert name in html.unescape(sheet)

    (tmp_path / "like.png").write_bytes(encoded(picture(4)))
    second = search("--like", "like.png", "library", "-n", "1")
    assert second.stdout == "1.000  library/scan.tif, page 2\n"
    assert "0 added to the index, 1 failed." in second.stderr


def test_a_later_run_embeds_only_what_is_new_and_forgets_what_is_gone(search, library, tmp_path):
    assert "4 added" in search("a", library, "--index", "i.db").stderr
    assert search("a", "library/inner", "--index", "i.db").stderr == ""
    assert count_items(tmp_path / "i.db") == 4

    before = os.stat(library / "a.png")
    edited = encoded(picture(9)).ljust(before.st_size, b"\0")
    (library / "a.png").write_bytes(edited)
    os.utime(library / "a.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    (library / "scan.tif").rename(library / "moved.tif")
    (library / "inner/b.png").unlink()
    shutil.copy(library / "moved.tif", library / "copy.tif")
    later = search("--like", "library/a.png", "library", "--index", "i.db", "--json")
    assert later.stderr == "1 added to the index, 2 done before.\n"
    assert places(later)[0] == ("library/a.png", None)
    pages = {(f"library/{name}.tif", page) for name in ("moved", "copy") for page in (1, 2)}
    assert set(places(later)[1:]) == pages

    library.rename(tmp_path / "unplugged")
    library.mkdir()
    assert "no photo, PDF or video" in search("a", "library", "--index", "i.db").stderr
    (tmp_path / "unplugged").replace(library)
    assert search("a", "library", "--index", "i.db").stderr == ""


def scripted_embedder(vector, name="some/model", on_image=lambda: None):
    def respond(request):
        if request.command == "GET":
            return 200, {}, json.dumps({"data": [{"id": name}]}).encode()
        if b"image_url" in request.body:
            on_image()
        return 200, {}, json.dumps({"data": [{"embedding": vector}]}).encode()

    return site(respond)


def test_a_kill_loses_no_finished_page(search, tmp_path):
    (tmp_path / "scan.tif").write_bytes(document([picture(n) for n in range(5)], "TIFF"))
    turns = threading.Semaphore(3)
    arguments = ["a", "scan.tif", "--index", "i.db", "--concurrency", "1"]
    with scripted_embedder([1, 0], on_image=turns.acquire) as url:
        command = [*FOVEAL, "search", *arguments, "--server", url]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
            wait_until(lambda: not turns._value and count_items(tmp_path / "i.db") == 3)
            process.kill()
        turns.release(9)
        result = search(*arguments, server=url)
    assert result.stderr == "2 added to the index, 3 done before.\n"
    assert len(result.stdout.splitlines()) == 5


def test_a_model_of_its_own_shares_the_servers_index(search, library, embedder_folder):
    served = search("a", library, "--index", "i.db")
    local = search("a", library, "--index", "i.db", "--model", embedder_folder, server=None)
    assert (local.stdout, local.stderr) == (served.stdout, "")


def test_a_chat_model_is_refused(search, library, server):
    assert "This model does not embed" in search("a", library, server=server.url).stderr


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["library"], "Give the words and then a folder"),
        (["library/a.png", "library"], "put --like before it"),
        (["a", "cat", "library"], "cat is no folder or file"),
        (["a", "library", "--html", "library/a.png"], "would replace that file"),
        (["a", "library", "--html", "a.html", "--index", "a.html"], "name one file"),
        (["a", "library", "--index", "library/a.png"], "file is not a database"),
    ],
)
def test_a_wrong_command_changes_nothing(search, library, args, words):
    result = search(*args)
    assert (result.returncode, result.stdout) == (1, "")
    assert words in result.stderr
    assert (library / "a.png").read_bytes() == encoded(picture(1))
