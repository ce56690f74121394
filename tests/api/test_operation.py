"""Logs, metrics, proxies, crowds, and clients that leave or do not read."""

import asyncio
import json
import re
import resource
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.helpers import ask, image, picture, wait_until
from tests.servers import paused, site

HELLO = ask("Hello.")
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


def raw_request(server, messages, **fields):
    body = json.dumps(server.body(messages, **fields)).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


@contextmanager
def sent(server, messages, **fields):
    """A request whose client reads nothing, and leaves at the end of the block."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", httpx.URL(server.url).port))
        connection.sendall(raw_request(server, messages, **fields))
        yield connection


def test_a_healthy_start_is_a_budget_and_a_ready_line(server):
    lines = [line for line in server.log.splitlines() if "Answers are exact" not in line][:5]
    assert all(" INFO " in line for line in lines)
    assert re.search("weights .*graphs .*activations .*KV cache", lines[2])
    assert lines[4].endswith(f"ready at {server.url}")
    assert server.url.startswith("http://127.0.0.1:")


def test_a_request_has_an_id_and_one_log_line_without_its_content(server):
    body = server.body(ask(image(picture(77)), "A confidential question."))
    reply = server.http.post("/v1/chat/completions", json=body, headers={"X-Request-Id": "mine-1"})
    assert reply.headers["x-request-id"] == "mine-1"
    (line,) = wait_until(lambda: [line for line in server.log.splitlines() if "mine-1" in line])
    for stage in ("fetch", "decode", "preprocess", "queue", "encoder", "first_token", "total"):
        assert f" {stage}=" in line
    assert not re.search("confidential|base64|iVBOR", server.log)
    assert server.http.get("/nowhere").headers["x-request-id"] in wait_until(
        lambda: "/nowhere" in server.log and server.log
    )


def test_waiting_for_the_engine_is_queueing_and_the_stages_add_up(server):
    def send(number):
        body = server.body(ask(image(picture(800 + number)), "What?"), max_tokens=1 + number, n=2)
        headers = {"X-Request-Id": f"queued-{number}"}
        return server.http.post("/v1/chat/completions", json=body, headers=headers)

    with ThreadPoolExecutor(3) as pool, paused(server.engine):
        replies = pool.map(send, range(3))
        wait_until(lambda: server.metric("num_requests_waiting") == 3, 10)
        time.sleep(1)
    assert all(reply.is_success for reply in replies)
    wait_until(lambda: server.log.count("id=queued-") == 3)
    for line in re.findall("id=queued-.*", server.log):
        seconds = {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+)s", line)}
        total = seconds.pop("total")  # by the clock
        first_token = seconds.pop("first_token")
        assert total / 2 < first_token <= total
        assert sum(seconds.values()) == pytest.approx(first_token, abs=0.005)
        assert seconds["queue"] > seconds["encoder"] + seconds["prefill"]


def test_process_metrics_include_the_engine(server):
    resident = re.search(r"\nprocess_resident_memory_bytes (.*)", server.http.get("/metrics").text)
    processes = [psutil.Process(server.process.pid), server.engine]
    assert float(resident[1]) > 0.95 * sum(process.memory_info().rss for process in processes)


def test_metrics_count_what_happened(server):
    def read():
        wait_until(server.is_idle)
        return {name: server.metric(name) for name in expected}

    messages = ask(image(picture(78)), "What?")
    count = server.http.post(
        "/tokenize", json={"messages": ask(image(picture(79)), "What?")}
    ).json()["count"]
    expected = {
        "prompt_tokens_total": 2 * count,
        "generation_tokens_total": 24,
        "prefix_cache_queries_total": 2 * count,
        "prefix_cache_hits_total": (count - 1) // 16 * 16,
        "mm_cache_queries_total": 2,
        "mm_cache_hits_total": 1,
        "image_decode_seconds_count": 1,
        "encoder_seconds_count": 1,
        "time_to_first_token_seconds_count": 2,
        "engine_restarts_total": 0,
    }
    before = read()
    for _ in range(2):
        server.chat(messages)
    assert {name: value - before[name] for name, value in read().items()} == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(server, stream):
    wait_until(server.is_idle)
    mark, num_left = server.metric("prefix_cache_queries_total"), server.log.count("client_left")
    # Four times what runs at once, so that some would start later if they were not dropped.
    with sent(server, HELLO, stream=stream, n=128, max_tokens=4000):
        wait_until(lambda: server.metric("num_requests_running"))
    wait_until(server.is_idle)
    assert server.metric("prefix_cache_queries_total") - mark <= 32 * 20
    assert server.log.count("client_left") == num_left + 1


def test_a_client_that_leaves_stops_its_download(server):
    begun, dropped = threading.Event(), threading.Event()

    def trickle():
        try:
            for _ in range(400):
                begun.set()
                time.sleep(0.05)
                yield b"."
        except GeneratorExit:
            dropped.set()

    with site(lambda _: (200, {}, trickle())) as url:
        with sent(server, ask(image(url))):
            assert begun.wait(30)
        assert dropped.wait(30)


def test_a_client_that_does_not_read_is_cut_off_and_holds_no_one_up(server):
    expected = server.say(HELLO)
    fields = {"stream": True, "n": 16, "max_tokens": 4000, "logprobs": True, "top_logprobs": 20}
    with sent(server, HELLO, **fields) as connection:
        wait_until(lambda: server.metric("num_requests_running"))
        assert server.say(HELLO) == expected
        wait_until(server.is_idle)
        with connection.makefile("rb") as response:
            events = re.findall(rb"data: (.*)", response.read())
    assert len(events) < 20_000
    assert json.loads(events[-1])["error"]["code"] == "slow_reader"


@pytest.mark.slow
def test_the_default_queue_holds_1600_requests(server):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    requests = [
        raw_request(server, ask(image(picture(i), "low")), max_tokens=2) for i in range(1600)
    ]

    async def finish(reader, writer):
        response = await reader.read()
        writer.close()
        return response

    async def crowd():
        with paused(server.engine):
            connections = []
            for request in requests:
                connections.append(
                    await asyncio.open_connection("127.0.0.1", httpx.URL(server.url).port)
                )
                connections[-1][1].write(request)
            await asyncio.to_thread(
                wait_until, lambda: server.metric("num_requests_waiting") >= 1560
            )
            assert server.is_healthy()
        return await asyncio.gather(*(finish(*connection) for connection in connections))

    assert sum(b'"finish_reason":"length"' in response for response in asyncio.run(crowd())) == 1600


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_a_stream_crosses_nginx_during_a_long_encode(server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {tmp_path}/pid; events {{}}
        http {{
            access_log off;
            {" ".join(f"{kind}_temp_path {tmp_path}/{kind};" for kind in kinds)}
            server {{
                listen 127.0.0.1:{port};
                location / {{ proxy_pass {server.url}; proxy_read_timeout 2s; }}
            }}
        }}""")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    messages = ask(image(picture(90)), "What?")
    nginx = subprocess.Popen([NGINX, "-e", "stderr", "-c", tmp_path / "nginx.conf"])
    try:
        wait_until(is_listening)
        with server.client_for(f"http://127.0.0.1:{port}") as client:
            with paused(server.engine):
                stream = server.chat(messages, stream=True, client=client)
                assert next(stream).choices[0].delta.role == "assistant", "it must not be buffered"
                time.sleep(4)  # twice nginx's patience
            choices = [chunk.choices[0] for chunk in stream]
    finally:
        nginx.terminate()
        nginx.wait()
    assert choices[-1].finish_reason == "length"
    assert "".join(choice.delta.content or "" for choice in choices) == server.say(messages)
