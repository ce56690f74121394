"""--root-path, behind a proxy that strips the prefix and behind one that does not."""

import pytest

from tests.api.apps import App

KEY = {"x-api-key": "sesame"}


@pytest.mark.parametrize("root_path", ["/a/eyes", "/v1", "/health"])
@pytest.mark.parametrize("is_stripped", [True, False])
def test_every_route_is_right_under_the_prefix(root_path, is_stripped):
    app = App(root_path=f"{root_path}/", api_key="sesame")
    prefix = "" if is_stripped else root_path
    for path in ("/health", "/health/live", "/", "/page.js"):
        assert app.get(prefix + path).status_code == 200
    for path in ("/v1/models", "/v1/models/echo", "/metrics", "/openapi.json"):
        assert app.get(prefix + path).status_code == 401
        assert app.get(prefix + path, headers=KEY).status_code == 200
    assert app.chat(f"{prefix}/v1/chat/completions", headers=KEY).status_code == 200
    assert app.chat(f"{prefix}/v1/messages").json()["type"] == "error"
    description = app.get(f"{prefix}/openapi.json", headers=KEY).json()
    assert description["servers"] == [{"url": root_path}]


def test_the_page_is_sent_to_the_url_from_which_its_links_work():
    app = App(root_path="eyes", api_key="sesame")
    assert app.get("/eyes").headers["Location"] == "/eyes/"
    assert app.get("/eyes2/health", headers=KEY).status_code == 404
