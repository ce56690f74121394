"""Links behind a proxy. The proxy is a mock, which connects to nothing but the test's own site."""

import base64
import select
import socket
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from tests.mm.test_sources import PNG, load, no_proxy, refusal  # noqa: F401
from tests.servers import site

PUBLIC = "1.2.3.4"  # only ever written to the mock


def resolver(*answers):
    """Gives each address in turn, and then the last for ever. nowhere.test has none."""
    remaining = list(answers)

    async def resolve(host):
        if host == "nowhere.test":
            raise socket.gaierror
        return [remaining.pop(0) if len(remaining) > 1 else remaining[0]]

    return resolve


@contextmanager
def proxy(monkeypatch, tunnels_to=None):
    """Lists what it is asked. Each tunnel leads to the site `tunnels_to`, or else is refused."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            requests.append(self)
            self.send_response(200 if tunnels_to else 403)
            self.end_headers()
            if tunnels_to:
                port = int(tunnels_to.rpartition(":")[2])
                with socket.create_connection(("127.0.0.1", port)) as upstream:
                    relay(self.connection, upstream)

        def do_GET(self):
            requests.append(self)
            is_moved = self.path.endswith("/moved")
            self.send_response(302 if is_moved else 200)
            self.send_header("Location", "/photo")
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("ALL_PROXY", f"http://ann:pass@127.0.0.1:{server.server_port}")
        try:
            yield requests
        finally:
            server.shutdown()


def relay(one, other):
    while True:
        source = select.select([one, other], [], [])[0][0]
        try:
            data = source.recv(65536)
            (other if source is one else one).sendall(data)
        except OSError:
            return
        if not data:
            return


def test_a_name_that_cannot_be_checked_never_reaches_the_proxy(monkeypatch):
    with proxy(monkeypatch) as requests:
        for scheme in ("http", "https"):
            assert "--allowed-media-domains" in refusal(f"{scheme}://nowhere.test/photo")
            assert "private address" in refusal(f"{scheme}://inner.test/photo")
    assert not requests


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_tunnel_goes_to_the_checked_address_and_the_host_sees_its_name(
    monkeypatch, tmp_path, scheme
):
    authority = trustme.CA()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("pictures.test").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def respond(request):
        assert "Proxy-Authorization" not in request.headers
        return 200, {}, request.headers["Host"].encode()

    with (
        site(respond, tls if scheme == "https" else None) as url,
        proxy(monkeypatch, tunnels_to=url) as requests,
    ):
        rebinding = resolver(PUBLIC, "127.0.0.1")
        assert load(f"{scheme}://pictures.test:81/a", resolver=rebinding) == b"pictures.test:81"
        (request,) = requests
        assert (request.command, request.path) == ("CONNECT", f"{PUBLIC}:81")
        assert (
            request.headers["Proxy-Authorization"]
            == f"Basic {base64.b64encode(b'ann:pass').decode()}"
        )
        if scheme == "https":
            assert "certificate" in refusal("https://other.test/a", resolver=resolver(PUBLIC))


def test_a_proxy_that_opens_no_tunnel_is_given_the_checked_address(monkeypatch):
    with proxy(monkeypatch) as requests:
        assert load("http://pictures.test/moved", resolver=resolver(PUBLIC)) == PNG
        assert "proxy refused" in refusal("https://pictures.test/a", resolver=resolver(PUBLIC))
        rebinding = resolver(PUBLIC, "127.0.0.1")
        assert "private address" in refusal("http://pictures.test/a", resolver=rebinding)
    assert all(PUBLIC in request.path for request in requests)
    forwarded = [(one.path, one.headers["Host"]) for one in requests if one.command == "GET"]
    assert forwarded == [
        (f"http://{PUBLIC}/moved", "pictures.test"),
        (f"http://{PUBLIC}/photo", "pictures.test"),
    ]
