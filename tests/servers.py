"""Real servers on loopback: foveal as a user starts it, and a small picture host."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import wait_until

FOVEAL = [sys.executable, "-m", "foveal"]


def run_foveal(*args, env=None, **options):
    command = [*FOVEAL, *map(str, args)]
    return subprocess.run(command, capture_output=True, env=os.environ | (env or {}), **options)


class Server:
    def __init__(self, *args, env=None, api_key="none", tls=True, port=0):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = [*FOVEAL, "serve", *map(str, args), "--port", str(port), "--device", "cpu"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | (env or {})
            )
        try:
            wait_until(lambda: "is ready at" in self.log or self.process.poll() is not None, 400)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url = re.search(r"is ready at ([^\s\"]+)", self.log)[1]
        headers = {"Authorization": f"Bearer {api_key}"}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=120, trust_env=False, verify=tls
        )
        self.client = self.client_for(self.url, api_key, tls)
        self.model = self.client.models.list().data[0].id

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.client.close()
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @staticmethod
    def client_for(url, api_key="none", tls=True):
        direct = openai.DefaultHttpxClient(trust_env=False, verify=tls)
        return openai.OpenAI(
            base_url=f"{url}/v1", api_key=api_key, max_retries=0, http_client=direct
        )

    @property
    def log(self):
        return self._log.read_text()

    def children(self, module=""):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if any(module in word for word in child.cmdline()):
                    found.append(child)
        return found

    @property
    def engine(self):
        return wait_until(lambda: self.children("foveal.engine.worker"))[0]

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        values = [s.value for f in families for s in f.samples if s.name == f"foveal:{name}"]
        assert values, name
        return sum(values)

    def is_healthy(self):
        return self.http.get("/health").status_code == 200

    def is_idle(self):
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(map(self.metric, names))

    def body(self, messages, **fields):
        usual = {"model": self.model, "messages": messages, "max_tokens": 12, "ignore_eos": True}
        return usual | fields

    def post(self, messages, **fields):
        return self.http.post("/v1/chat/completions", json=self.body(messages, **fields))

    def chat(self, messages, stream=False, client=None, **fields):
        """Through the official client."""
        return (client or self.client).chat.completions.create(
            model=self.model,
            messages=messages,
            stream=stream,
            extra_body=self.body(messages, **fields),
        )

    def say(self, messages, **fields):
        return self.chat(messages, **fields).choices[0].message.content

    def refusal(self, messages, status=400, **fields):
        return error_of(self.post(messages, **fields), status)


def text_of(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(is_gone, processes)), 20)


def error_of(response, status):
    assert response.status_code == status, response.text[:500]
    assert len(response.content) < 1000
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@contextmanager
def paused(process):
    """A stopped engine stands in for a step that takes as long as the test needs."""
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


@contextmanager
def site(respond, tls=None):
    """Answers each request with `respond(handler)`: a status, headers, and bytes or an iterator."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = respond(self)
            with suppress(OSError):
                self.send_response(status)
                length = {"Content-Length": len(body)} if isinstance(body, bytes) else {}
                for name, value in (length | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                for chunk in [body] if isinstance(body, bytes) else body:
                    self.wfile.write(chunk)

        def do_POST(self):
            self.body = self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        if tls:
            host.socket = tls.wrap_socket(host.socket, server_side=True)
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{host.server_port}"
        finally:
            host.shutdown()


@contextmanager
def scripted(answer, model="some/model"):
    """A chat server whose `answer(body)` gives a text and a finish reason. It lists the bodies."""
    bodies = []

    def respond(handler):
        if handler.command == "GET":
            return 200, {}, json.dumps({"data": [{"id": model}]}).encode()
        bodies.append(body := json.loads(handler.body))
        text, reason = answer(body)
        usage = {"prompt_tokens": 1, "completion_tokens": body["max_tokens"]}
        chunk = {"choices": [{"delta": {"content": text}, "finish_reason": reason}], "usage": usage}
        return 200, {"Content-Type": "text/event-stream"}, f"data: {json.dumps(chunk)}\n\n".encode()

    with site(respond) as url:
        yield url, bodies
