"""What reaches a terminal, and what happens when nothing can be written."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from tests.helpers import encoded, picture
from tests.servers import FOVEAL, site

NAME = "a\x1b]0;owned\x07\n\x9b"
ANSWER = "One\x1b[2J\rtwo\x9b\n\tthree"


@pytest.fixture
def describe(tmp_path, monkeypatch):
    """The command's start, with a server that always gives ANSWER."""

    def respond(request):
        if request.path.endswith("/models"):
            return 200, {}, b'{"data": [{"id": "m"}]}'
        choices = [{"delta": {"content": ANSWER}, "finish_reason": "stop"}]
        chunk = {"choices": choices, "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
        events = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        return 200, {"Content-Type": "text/event-stream"}, events.encode()

    monkeypatch.chdir(tmp_path)
    (tmp_path / f"{NAME}.png").write_bytes(encoded(picture()))
    with site(respond) as url:
        yield [*FOVEAL, "describe-image", "--server", url]


def on_terminal(command):
    ours, theirs = pty.openpty()
    subprocess.run(command, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while more := terminal.read(4096):
            shown += more
    return shown.decode().replace("\r\n", "\n").replace("\r\x1b[K", "")  # our own status line


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ([f"{NAME}.png"], "One\\x1b[2J\\rtwo\\x9b\n\tthree"),
        ([".", f"{NAME}.gif"], "a\\x1b]0;owned\\x07\\n\\x9b.png: One\\x1b"),
        ([f"{NAME}.gif"], "\\x9b.gif: no such file"),
        ([".", "-o", "-"], "two\\u009b"),
    ],
    ids=["one image", "a batch", "an error", "JSON"],
)
def test_control_characters_are_escaped_on_a_terminal(describe, args, expected):
    shown = on_terminal([*describe, *args])
    assert expected in shown
    assert not set(shown) & set("\x1b\x07\r\x9b")


def test_what_is_stored_or_piped_is_unchanged(describe, tmp_path):
    subprocess.run([*describe, ".", "--sidecar", "-o", "out.jsonl"], check=True)
    row = json.loads((tmp_path / "out.jsonl").read_bytes())
    assert (row["source"], row["text"]) == (f"{NAME}.png", ANSWER)
    piped = subprocess.check_output([*describe, f"{NAME}.png"])
    assert piped == (tmp_path / f"{NAME}.txt").read_bytes() == f"{ANSWER}\n".encode()


@pytest.mark.parametrize("args", [[f"{NAME}.png"], ["."], [".", "-o", "-"], ["--help"]])
def test_a_full_disk_is_one_line(describe, args):
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*describe, *args], stdout=full, stderr=subprocess.PIPE)
    said = b"error: Standard output cannot be written (No space left on device).\n"
    assert (done.returncode, done.stderr) == (1, said)
