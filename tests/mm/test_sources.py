"""Data URLs, files and links. Every connection goes to loopback, and names resolve in the test."""

import asyncio
import base64
import gzip
import itertools
import os
import socket
import ssl
import time
import tracemalloc
import zlib
from contextlib import aclosing
from urllib.parse import quote

import pytest
import trustme

from foveal import RequestError, Settings
from foveal.mm import network
from foveal.mm.sources import Sources
from foveal.protocol.chat import ImagePart
from tests.helpers import data_url, encoded, picture
from tests.servers import site

PNG = encoded(picture())
PNG += bytes((1 - len(PNG)) % 3)  # a length that needs padding
BASE64 = base64.b64encode(PNG).decode()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


async def loopback(host):
    if host == "nowhere.test":
        raise socket.gaierror
    return ["127.0.0.1"]


def load(*urls, resolver=loopback, trusted=False, **settings):
    """The bytes of the last of `urls`, all loaded by one client."""

    async def run():
        async with aclosing(Sources(Settings(**settings), resolver)) as sources:
            return [await sources.load(ImagePart(u, trusted=trusted), lambda _: None) for u in urls]

    return asyncio.run(run())[-1].data


def refusal(url, **options):
    with pytest.raises(RequestError) as caught:
        load(url, **options)
    assert "secret" not in str(caught.value)
    return str(caught.value)


SPELLINGS = {
    "plain": data_url(PNG),
    "no padding": data_url(PNG).rstrip("="),
    "line breaks": "data:image/png;base64,"
    + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
    "url-safe": "data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode(),
    "upper case": "DATA:IMAGE/PNG;BASE64," + BASE64,
    "charset": "data:image/png;charset=utf-8;base64," + BASE64,
    "wrong type": "data:text/html;base64," + BASE64,
    "no type": "data:;base64," + BASE64,
    "no base64 mark": "data:image/png," + BASE64,
    "percent-encoded base64": "data:image/png;base64," + quote(BASE64, safe=""),
    "percent-encoded bytes": "data:image/png," + quote(PNG),
    "spaces around": f"\n  {data_url(PNG)} \n",
    "bare": BASE64,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_data_url(spelling):
    assert load(SPELLINGS[spelling]) == PNG


def test_a_bare_jpeg_is_not_taken_for_a_path():
    jpeg = encoded(picture(), "JPEG")
    assert base64.b64encode(jpeg).startswith(b"/9j/")
    assert load(base64.b64encode(jpeg).decode()) == jpeg


def test_long_percent_encoding_is_read_across_slices():
    data = os.urandom(200_000)
    assert load("data:image/png," + quote(data)) == data


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64", "no comma"),
        (f"data:image/png;base64,b'{BASE64}'", "base64 is not valid"),
        ("data:image/png;base64,secrét", "base64 is not valid"),
        ("s3://bucket/secret.png", "'s3:' links"),
        ("/home/secret/photo", "--allowed-local-media-path"),
        ("secret.png", "neither"),
        ("http://", "not a valid URL"),
        ("http://pictures.test:99999/secret", "not a valid URL"),
        ("http://[::secret]/", "not a valid URL"),
        ("http://nowhere.test/secret", "not found"),
    ],
)
def test_a_bad_url_is_explained(url, cause):
    assert cause in refusal(url)


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    allowed, sibling = tmp_path / "pictures", tmp_path / "pictures-2"
    for folder in (allowed, sibling):
        folder.mkdir()
        (folder / "café 1.png").write_bytes(PNG)
    (allowed / "link.png").symlink_to(sibling / "café 1.png")
    os.mkfifo(allowed / "pipe")
    inside, options = (allowed / "café 1.png").as_uri(), {"allowed_local_media_path": allowed}

    assert load(inside, **options) == PNG
    assert "--allowed-local-media-path" in refusal(inside)
    for name in ["link.png", "../pictures-2/café 1.png", "%2e%2e/pictures-2/absent.png"]:
        assert "--allowed-local-media-path" in refusal(f"{allowed.as_uri()}/{name}", **options)
    assert "cannot be read" in refusal(f"{allowed.as_uri()}/absent.png", **options)
    assert "not a regular file" in refusal(f"{allowed.as_uri()}/pipe", **options)
    assert "--max-image-bytes" in refusal(inside, max_image_bytes=100, **options)
    assert load((sibling / "café 1.png").as_uri(), trusted=True) == PNG


def test_the_size_limit_is_exact():
    assert load(data_url(PNG), max_image_bytes=len(PNG)) == PNG
    assert "--max-image-bytes" in refusal(data_url(PNG), max_image_bytes=len(PNG) - 1)


def drip():
    for _ in range(100):
        time.sleep(0.05)
        yield b"."


GZIP = {"Content-Encoding": "gzip"}
BOMB = gzip.compress(bytes(50_000_000))


@pytest.fixture
def host():
    """A picture host's URL under a made-up name, and the requests that it has had."""
    requests = []

    def respond(request):
        requests.append(request)
        elsewhere = f"http://inner.test:{request.server.server_port}/photo"
        endless = itertools.repeat(bytes(9999), 10**5)
        return {
            "/moved": (302, {"Location": "/photo", "Set-Cookie": "who=ann"}, b""),
            "/moved-with-a-body": (
                302,
                {"Location": "/photo"},
                itertools.repeat(bytes(9999), 10**5),
            ),
            "/elsewhere": (307, {"Location": elsewhere}, b""),
            "/to-a-file": (302, {"Location": "file:///secret"}, b""),
            "/loop": (302, {"Location": "/loop"}, b""),
            "/gone?secret": (404, {}, b"secret"),
            "/gzip": (200, {"Content-Encoding": "gzip"}, gzip.compress(PNG)),
            "/deflate": (200, {"Content-Encoding": "deflate"}, zlib.compress(PNG)),
            "/members": (200, GZIP, gzip.compress(PNG[:50]) + gzip.compress(PNG[50:])),
            "/padded": (200, GZIP, itertools.chain([gzip.compress(PNG)], endless)),
            "/cut-gzip": (200, GZIP, gzip.compress(PNG)[:-20]),
            "/not-gzip": (200, {"Content-Encoding": "gzip"}, PNG),
            "/bomb": (200, {"Content-Encoding": "gzip"}, BOMB),
            "/endless": (200, {}, itertools.repeat(bytes(9999), 10**5)),
            "/declared": (200, {"Content-Length": 10**12}, drip()),
            "/cut": (200, {"Content-Length": len(PNG)}, PNG[:50]),
            "/drip": (200, {}, drip()),
        }.get(request.path, (200, {}, PNG))

    with site(respond) as url:
        yield url.replace("127.0.0.1", "pictures.test"), requests


@pytest.mark.parametrize(
    "path", ["/photo", "/moved", "/moved-with-a-body", "/gzip", "/deflate", "/members", "/padded"]
)
def test_a_link_is_fetched(host, path):
    assert load(f" {host[0]}{path}\n", allow_private_media=True) == PNG


def test_what_the_host_sees(host):
    url, requests = host
    signed = "/a%2Fb%20c+d.png?sig=x%2By%3D&t=a:b,c~"
    load(url + "/moved", url + signed, allow_private_media=True)
    assert requests[-1].path == signed
    assert requests[-1].headers["User-Agent"].startswith("foveal/")
    assert requests[-1].headers["Host"].startswith("pictures.test:")
    assert "Cookie" not in requests[-1].headers


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/gone?secret", "404 Not Found"),
        ("/loop", "redirects more than"),
        ("/to-a-file", "not a valid URL"),
        ("/not-gzip", "damaged"),
        ("/cut", "truncated"),
        ("/cut-gzip", "truncated"),
        ("/drip", "--media-timeout"),
    ],
)
def test_a_bad_link_is_explained(host, path, cause):
    timeout = 0.5 if path == "/drip" else 30
    assert cause in refusal(host[0] + path, allow_private_media=True, media_timeout=timeout)


@pytest.mark.parametrize("path", ["/bomb", "/endless", "/declared"])
def test_the_size_cap_is_applied_while_reading(host, path):
    tracemalloc.start()
    message = refusal(host[0] + path, allow_private_media=True, max_image_bytes="1MB")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "--max-image-bytes" in message
    assert peak < 10_000_000


def test_which_addresses_are_public():
    private = ["10.1.2.3", "172.16.0.1", "192.168.0.1", "127.8.8.8", "169.254.1.1", "100.64.0.1"]
    private += ["0.0.0.0", "224.0.0.1", "::", "::1", "fe80::1", "fc00::1", "fec0::1", "ff0e::1"]
    private += ["::ffff:127.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"]
    assert not list(filter(network.is_public, private))
    assert all(map(network.is_public, ["1.2.3.4", "::ffff:1.2.3.4", "2a00::1", "64:ff9b::1.2.3.4"]))


def test_a_private_host_is_refused_before_any_connection(host):
    url, requests = host
    assert "--allow-private-media" in refusal(url)
    assert not requests
    assert load(url, trusted=True) == PNG


def test_each_hop_is_checked_and_the_checked_address_is_used(host, monkeypatch):
    url, requests = host
    monkeypatch.setattr(network, "is_public", "127.0.0.1".__eq__)
    asked = []

    async def rebinding(name):
        """Public the first time that it is asked, and private ever after."""
        asked.append(name)
        return ["127.0.0.1"] if len(asked) == 1 else ["127.0.0.1", "127.0.0.2"]

    assert "'inner.test' has a private address" in refusal(url + "/elsewhere", resolver=rebinding)
    assert asked == ["pictures.test", "inner.test"]
    assert [request.path for request in requests] == ["/elsewhere"]


def test_listed_hosts_are_the_only_ones(host):
    url, listed = host[0], {"allowed_media_domains": "Pictures.test,other.test"}
    assert load(url, **listed) == PNG
    for other in (url + "/elsewhere", url.replace("//", "//more.")):
        assert "--allowed-media-domains" in refusal(other, **listed)


def test_the_certificate_is_checked_against_the_name(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("pictures.test").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with site(lambda _: (200, {}, PNG), tls) as url:
        right, wrong = (
            url.replace("http://127.0.0.1", f"https://{n}.test") for n in ("pictures", "x")
        )
        assert load(right, allow_private_media=True) == PNG
        with pytest.raises(RequestError, match="certificate"):
            load(right, wrong, allow_private_media=True)


def test_behind_a_proxy(host, monkeypatch):
    url, requests = host
    monkeypatch.setenv("HTTP_PROXY", url.replace("pictures.test", "127.0.0.1"))
    assert load("http://nowhere.test/photo", allowed_media_domains="nowhere.test") == PNG
    assert "private address" in refusal("http://inner.test/photo")
    assert "domains" in refusal("http://nowhere.test/photo", allowed_media_domains="a.test")
    monkeypatch.setenv("NO_PROXY", "pictures.test")
    load(url + "/direct", allow_private_media=True)
    assert [request.path for request in requests] == ["http://nowhere.test/photo", "/direct"]
