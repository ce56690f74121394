"""A Hugging Face hub on loopback, which serves local folders."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class Hub:
    def __init__(self):
        self.repositories = {}  # a folder for each name and revision
        self.downloads = []
        self.limits = {}  # for a part of a path, the headers of each 429 that it will get first

    def add(self, name, folder, revision="main"):
        commit = hashlib.sha1(bytes(folder)).hexdigest()
        self.repositories |= {(name, one): (commit, folder) for one in (revision, commit)}

    def answer(self, method, path):
        for part, refusals in self.limits.items():
            if part in path and refusals:
                return 429, refusals.pop(), b""
        owner, model, *rest = path.removeprefix("/api/models").split("/")[1:]
        kind, revision, *file = rest or ["revision", "main"]
        if (f"{owner}/{model}", revision) not in self.repositories:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit, folder = self.repositories[f"{owner}/{model}", revision]
        if kind == "resolve":
            data = folder.joinpath(*file).read_bytes()
            self.downloads += ["/".join(file)] * (method == "GET")
            return 200, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": commit}, data
        tree = [
            {"type": "file", "path": str(p.relative_to(folder)), "size": 1, "oid": commit}
            for p in folder.rglob("*.*")
        ]
        return 200, {}, json.dumps(tree if kind == "tree" else {"id": "", "sha": commit}).encode()


@contextmanager
def running_hub(monkeypatch, cache):
    """Points this process's hub library at a new Hub, and at an empty cache."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        url = f"http://127.0.0.1:{host.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            host.shutdown()
