import os
import pty
import subprocess
import termios
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from foveal.cli.chat.attachments import split_message
from tests.helpers import ask, encoded, image, picture, say, wait_until
from tests.servers import FOVEAL, paused, run_foveal

PNG = encoded(picture())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "my cat.png", "it's.png"):
        Path(name).write_bytes(PNG)


@pytest.mark.parametrize(
    ("line", "text", "sources"),
    [
        ("What's in a.png?", "What's in ?", ["a.png"]),
        ("'my cat.png' Isn't  it?", "Isn't  it?", ["my cat.png"]),
        (r'my\ cat.png "my cat.png"', "", ["my cat.png"] * 2),
        (r"'it'\''s.png' it\'s.png", "", ["it's.png"] * 2),
        ("See https://a.test/b.JPG?w=1", "See", ["https://a.test/b.JPG?w=1"]),
        ("Is /no/such.png red?", "Is  red?", ["/no/such.png"]),
        ("Name it logo.png, and/or C:\\x", "Name it logo.png, and/or C:\\x", []),
    ],
)
def test_pictures_are_taken_out_and_the_rest_stays_as_typed(line, text, sources):
    assert split_message(line)[:2] == (text, sources)


def test_a_bad_path_costs_one_message(server, tiny_model):
    lines = "a.png Why?\n/no/such.png Why?\nAnd?\n/new\nAnd?\n"
    done = run_foveal("chat", tiny_model, "--max-tokens", 5, input=lines.encode())

    def answer(chat):
        return server.say(chat, max_tokens=5, ignore_eos=False).lstrip()

    first = answer(chat := ask(image(PNG), "Why?"))
    answers = first, answer([*chat, say("assistant", first), *ask("And?")]), answer(ask("And?"))
    assert done.stdout.decode() == "".join(f"{text}\n" for text in answers)
    assert b"error: /no/such.png: the file cannot be read" in done.stderr


def test_ctrl_c_stops_the_answer_and_the_up_key_brings_the_line_back(tiny_model, tmp_path):
    ours, theirs = pty.openpty()
    shown = bytearray()

    def watch():
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown.extend(chunk)

    def type_until(keys, words):
        start = len(shown)
        os.write(ours, keys)
        wait_until(lambda: words in shown[start:])

    env = os.environ | {"XDG_STATE_HOME": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = ["setsid", "--ctty", *FOVEAL, "chat", tiny_model, "--max-tokens", "5"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        try:
            os.close(theirs)
            threading.Thread(target=watch, daemon=True).start()
            type_until(b"", b">")
            children = psutil.Process(process.pid).children()
            (engine,) = [c for c in children if "foveal.engine.worker" in c.cmdline()]
            with paused(engine):
                type_until(b"Hello.\r", b"\x1b[?2004l")
                wait_until(lambda: termios.tcgetattr(ours)[3] & termios.ISIG)
                time.sleep(0.5)  # for the line to become a request
                type_until(b"\x03", b"[stopped]")
                wait_until(lambda: b">" in shown.rpartition(b"[stopped]")[2])
            type_until(b"\x1b[A", b"Hello.")
            type_until(b"\r", b"\x1b[?2004h")  # the next prompt, after an answer
            assert b"error" not in shown
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
    assert "+Hello." in (tmp_path / "foveal/history").read_text()


@pytest.mark.slow
def test_a_model_that_cannot_load_leaves_the_last_one_in_place(server, tiny_model):
    lines = f"/model ./nowhere\nHello.\n/new\n/model {tiny_model}\nHello.\n"
    done = run_foveal("chat", tiny_model, "--max-tokens", 5, input=lines, text=True)
    answer = server.say(ask("Hello."), max_tokens=5, ignore_eos=False).lstrip()
    assert done.stdout == f"{answer}\n" * 2
    assert "./nowhere is not a folder" in done.stderr
