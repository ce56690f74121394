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
        assert re.fullmatch(
            r'</?(p|pre|code|small|table|thead|tbody|t[rhd])( class="[^"]*")?>', tag
        )


def test_line_breaks_and_addresses_are_kept():
    html = render("Tea\n[a]: https://example.com").json()["html"]
    assert html == "<p>Tea<br>\n[a]: https://example.com</p>\n"


def test_backslashes_are_kept():
    text = r"\\server\share and \[ a \, b \]"
    assert render(f"**Use** {text}").json()["html"] == f"<p><strong>Use</strong> {text}</p>\n"


def test_a_list_keeps_its_numbers():
    html = render("3. a\n7. b\n   - c").json()["html"]
    assert re.findall(r"<li.*?>", html) == ['<li value="3">', '<li value="7">', "<li>"]
    assert '<li value="123456" class="wide">' in render("123456. a").json()["html"]


@pytest.mark.parametrize("text", ["| a |\n| - |\n| b | 42 |", "2*3*4", "007. Bond", "__init__"])
def test_a_block_that_markdown_would_alter_is_shown_as_written(text):
    html = render(f"很**好**的\r\n\r\n{text}").json()["html"]
    assert html == f'<p>很<strong>好</strong>的</p>\n<p class="plain">{text}</p>\n'


def test_the_words_on_a_code_fence_are_shown():
    assert render("```Total 42\na\n```").json()["html"].startswith("<small>Total 42</small>")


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
