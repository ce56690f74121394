"""Which web pages may call the server. The headers are those that a browser and a proxy send."""

import pytest

from tests.api.apps import App

FOREIGN = "https://other.test"
REBOUND = {"Host": "other.test:8000", "Origin": "http://other.test:8000"}


@pytest.mark.parametrize(
    "origin",
    [FOREIGN, "null", "http://127.0.0.1:8001", "http://127.0.0.1:8000.other.test", "http://["],
)
def test_a_foreign_page_starts_no_work(origin):
    app = App()
    reply = app.chat(headers={"Origin": origin, "Content-Type": "text/plain"})
    assert reply.status_code == 403
    assert reply.json()["error"]["code"] == "origin_not_allowed"
    assert "--allowed-origins" in reply.json()["error"]["message"]
    assert not app.backend.admitted


def test_the_refusal_has_the_routes_own_shape():
    reply = App().chat("/v1/messages", headers={"Origin": FOREIGN})
    assert (reply.status_code, reply.json()["type"]) == (403, "error")
    assert reply.json()["error"]["type"] == "permission_error"


def test_a_foreign_page_is_not_let_to_send_the_pages_header():
    asks = {"Access-Control-Request-Method": "POST", "Origin": FOREIGN}
    asks["Access-Control-Request-Headers"] = "x-foveal-page"
    for app in (App(), App(allowed_origins="https://app.test")):
        reply = app.request("OPTIONS", "/tokenize", headers=asks)
        assert reply.status_code == 403
        assert "Access-Control-Allow-Origin" not in reply.headers


@pytest.mark.parametrize(
    "host", ["localhost:8000", "127.0.0.1:8000", "[::1]:8000", "localhost:9999", "192.0.2.7"]
)
def test_the_servers_own_page_is_answered(host):
    assert App().chat(headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://eyes.test", "X-Foveal-Page": "1"},
        {"Origin": "https://eyes.test", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "https://eyes.test", "Sec-Fetch-Site": "same-origin", "Host": "eyes.test"},
    ],
)
def test_the_own_page_is_answered_behind_a_proxy(headers):
    app = App()
    assert app.chat(headers=headers).status_code == 200
    assert app.get("/page.js", headers={"Origin": headers["Origin"]}).status_code == 200


@pytest.mark.parametrize(
    "settings", [{}, {"host": "localhost"}, {"host": "0.0.0.0", "published_at": "127.0.0.1:8000"}]
)
def test_a_name_pointed_at_a_keyless_loopback_server_is_foreign(settings):
    forged = {"X-Foveal-Page": "1", "X-Forwarded-Host": "localhost", "X-Forwarded-Proto": "https"}
    app = App(**settings)
    assert app.chat(headers=REBOUND).status_code == 403
    assert app.chat(headers=REBOUND | forged).status_code == 403
    assert app.chat(headers={"Host": REBOUND["Host"]}).status_code == 200  # it is no web page


@pytest.mark.parametrize(
    "settings",
    [
        {"host": "0.0.0.0"},
        {"host": "0.0.0.0", "published_at": "0.0.0.0:8000"},
        {"api_key": "sesame"},
        {"allowed_origins": REBOUND["Origin"]},
    ],
)
def test_other_servers_may_have_any_name(settings):
    assert App(**settings).chat(headers=REBOUND | {"x-api-key": "sesame"}).status_code == 200


@pytest.mark.parametrize(
    ("allowed", "origin"), [("*", FOREIGN), ("null", "null"), ("https://Other.test:443/", FOREIGN)]
)
def test_an_allowed_page_is_answered_and_may_read_the_reply(allowed, origin):
    reply = App(allowed_origins=allowed).chat(headers={"Origin": origin})
    assert reply.status_code == 200
    assert reply.headers["Access-Control-Allow-Origin"] in ("*", origin)


def test_a_key_may_end_in_a_byte_that_is_a_space_in_latin_1():
    reply = App(api_key="voil\u00e0").chat(headers={b"x-api-key": "voil\u00e0".encode()})
    assert reply.status_code == 200
