"""What a folder run takes, and what it says of the rest."""

from pathlib import Path

from foveal.cli.batch.inputs import find_sources
from foveal.cli.batch.skipped import Skipped
from tests.cli.mocks import batch_server
from tests.helpers import encoded, picture, video
from tests.servers import run_foveal


def test_videos_are_described_and_the_rest_is_counted(tmp_path):
    files = {
        "live.jpg": encoded(picture(), "JPEG"),
        "live.MOV": video(2),
        "tv.ts": video(2, "mpegts"),
        "app.ts": b"Good: string;\n" * 100,
        "app.mts": b"export {};",
        "a.CR2": b"",
        "b.dng": b"",
        ".DS_Store": b"",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with batch_server() as (url, bodies):
        flags = [".", "--sidecar", "-o", "out.jsonl", "--csv", "t.csv", "--server", url]
        first = run_foveal("describe-image", *flags, cwd=tmp_path, text=True)
        second = run_foveal("describe-image", *flags, cwd=tmp_path, text=True)
    note = "4 skipped: 2 raw files (a.CR2, ...), 1 .mts file (app.mts), 1 .ts file (app.ts).\n"
    assert first.stderr == note + "3 answered.\n"
    assert second.stderr == note + "0 answered, 3 done before.\n"
    kinds = sorted(body["messages"][0]["content"][0]["type"] for body in bodies)
    assert kinds == ["image_url", "video_url", "video_url"]
    assert {path.name for path in tmp_path.glob("*.txt")} == {"live.txt", "live.MOV.txt", "tv.txt"}


def test_videos_and_hidden_pictures_are_counted_unless_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("@eaDir").mkdir()
    for name in ("a.mp4", "b.mp4", ".c.png", "._a.mp4", "@eaDir/d.png"):
        Path(name).touch()
    skipped = Skipped()
    sources = find_sources([".", "b.mp4"], skipped)
    assert sources == ["b.mp4"]
    assert skipped.describe(sources) == (
        "3 skipped: 1 hidden or system folder (@eaDir), 1 hidden file (.c.png), 1 video (a.mp4)."
    )
