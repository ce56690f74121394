"""Clients that hold a connection and do little with it."""

import select
import socket
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from tests.helpers import ask, image, picture
from tests.servers import Server, paused, text_of

FEW_FILES = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 128))"
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
POST = b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def hasty(tiny_model):
    with Server(tiny_model, "--client-timeout", 1) as running:
        yield running


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 30)


def drip_until_closed(connection, drop):
    """Sends `drop` five times a second, and returns all that the server says."""
    said = b""
    with suppress(ConnectionError):
        for _ in range(300):
            if not select.select([connection], [], [], 0.2)[0]:
                connection.sendall(drop)
            elif not (more := connection.recv(4096)):
                break
            else:
                said += more
        else:
            pytest.fail("it was never closed")
    return said


@pytest.mark.parametrize(
    ("opening", "drop", "status"),
    [
        (b"", b"", b""),
        (HEALTH[:-2] + b"X: ", b"x", b""),
        (HEALTH + HEALTH[:-2] + b"X: ", b"x", b"200"),
        (POST % (b"/tokenize", 9999), b" ", b"408"),
        (POST % (b"/nowhere", 9999), b" ", b"404"),
    ],
    ids=["nothing", "headers", "a second request's headers", "a body", "a refused body"],
)
def test_a_connection_that_drips_is_closed(hasty, opening, drop, status):
    with connect(hasty) as connection:
        connection.sendall(opening)
        assert drip_until_closed(connection, drop)[9:12] == status


def test_a_slow_answer_a_kept_connection_and_a_steady_upload_outlast_the_timeout(hasty):
    def let_the_timeout_pass(meanwhile=b""):
        with connect(hasty) as silent:
            while not select.select([silent], [], [], 0.1)[0]:
                uploading.sendall(meanwhile)
                yield len(meanwhile)

    body = b'{"prompt": "Hi."}'.rjust(5_000_000)
    with connect(hasty) as kept, connect(hasty) as uploading, paused(hasty.engine):
        kept.sendall(HEALTH)
        stream = hasty.chat(ask("Hi."), stream=True)
        uploading.sendall(POST % (b"/tokenize", len(body)))
        num_sent = sum(size for _ in range(2) for size in let_the_timeout_pass(b" " * 4096))
        uploading.sendall(body[num_sent:])
        assert uploading.recv(12) == b"HTTP/1.1 200"
        kept.sendall(HEALTH)
        assert drip_until_closed(kept, b"x").count(b"HTTP/1.1 200") == 2
    assert text_of(stream) == hasty.say(ask("Hi."))


def test_idle_connections_give_way_at_the_limit_on_open_files(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FEW_FILES)
    with Server(tiny_model, env={"PYTHONPATH": str(tmp_path)}) as server, ExitStack() as stack:
        assert psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE) == (128, 128)
        with paused(server.engine):
            stream = server.chat(ask("Hi."), stream=True)
            silent = [stack.enter_context(connect(server)) for _ in range(300)]
            with connect(server) as newcomer:
                newcomer.sendall(HEALTH)
                assert newcomer.recv(12) == b"HTTP/1.1 200"
        assert text_of(stream)
        assert not select.select(silent[-1:], [], [], 0)[0], "the newest is still open"
        assert server.post(ask(image(picture()))).status_code == 200
        (warning,) = [line for line in server.log.splitlines() if " INFO " not in line]
        assert "ulimit -n" in warning


def test_headers_without_an_end_are_refused(hasty):
    with connect(hasty) as connection:
        connection.sendall(HEALTH[:-2] + b"X: " + b"x" * 20_000)
        assert connection.recv(4096)[9:12] == b"400"
