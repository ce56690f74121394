"""POST /markdown, which renders the page's answers."""

import re

import pytest

from foveal.api.page.markdown import MAX_BODY_BYTES
from tests.api.apps import App


def render(text, app=None, path="/markdown", **options):
    return (app or App()).request("POST", path, json={"text": text}, **options)


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        "<div onclick=alert(1)>\n\n<!-- note -->",
        "![a](picture.png) [a](javascript:alert(1)) <https://example.com> www.example.com",
        "[a]\n\n[a]: https://example.com",
        '```"><img src=x>\n</code></pre><img src=x>\n```',
        "| <img src=x> |\n| :-: |\n| &lt;img src=x&gt; |",
    ],
)
def test_no_text_becomes_a_tag_that_runs_or_loads(text):
    html = render(text).json()["html"]
    for tag in re.findall(r"<[^>]*>", html):
        assert re.fullmatch(r'</?(p|pre|code|table|thead|tbody|tr|th|td)( class="[^"]*")?>', tag)


def test_line_breaks_and_addresses_are_kept():
    html = render("Tea\n[a]: https://example.com").json()["html"]
    assert html == "<p>Tea<br>\n[a]: https://example.com</p>\n"


def test_a_long_text_and_a_huge_table_are_refused():
    assert render("a" * (MAX_BODY_BYTES - 20)).status_code == 200
    assert render("a" * MAX_BODY_BYTES).status_code == 413
    padded_table = "|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200
    assert "table cells" in render(padded_table).json()["error"]["message"]


def test_it_needs_the_key_and_is_under_the_root_path():
    app = App(api_key=("sesame",), root_path="/vlm")
    assert render("*a*", app, "/vlm/markdown").status_code == 401
    reply = render("*a*", app, "/vlm/markdown", headers={"x-api-key": "sesame"})
    assert reply.json() == {"html": "<p><em>a</em></p>\n"}
