"""The page at the root, in a real Chromium."""

import base64
import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import ask, document, encoded, image, picture, say
from tests.servers import Server, paused

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Debian's chromium")
expect.set_options(timeout=60_000)

KEY = "sesame"
TRANSFER = """([kind, data, type]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(data), c => c.charCodeAt())], "a", {type}));
  const options = {bubbles: true, dataTransfer: transfer, clipboardData: transfer};
  document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""


@pytest.fixture(scope="module")
def locked(tiny_model):
    with Server(tiny_model, "--api-key", KEY, "--max-model-len", 400, api_key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, locked):
    """Unlocked by keyboard, on a phone's screen."""
    with browser.new_context(viewport={"width": 360, "height": 640}) as context:
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(locked.url)
        expect(page.get_by_label("This server needs its API key")).to_be_focused()
        page.keyboard.type(f"{KEY}\n")
        expect(page.locator("#model")).to_have_text(locked.model)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert not faults
        assert all(url.startswith((locked.url, "data:")) for url in urls)


def give(page, kind, data, media_type="image/png"):
    page.evaluate(TRANSFER, [kind, base64.b64encode(data).decode(), media_type])
    expect(page.get_by_role("button", name="Remove a")).to_be_visible()


def turn(page, question):
    """Asks, and waits for the end."""
    count = page.locator("article").count()
    page.keyboard.type(f"{question}\n")
    last = page.locator("article").nth(count)
    expect(last).to_have_attribute("aria-busy", "false")
    return last


def shorten(page, length):
    def change(route):
        body = route.request.post_data_json | {"max_tokens": length, "ignore_eos": True}
        route.continue_(post_data=json.dumps(body))

    page.route("**/v1/chat/completions", change)


@pytest.mark.parametrize("kind", ["drop", "paste"])
def test_a_picture_is_asked_about_twice(page, locked, kind):
    shown = picture(len(kind))
    shorten(page, 12)
    give(page, kind, encoded(shown))
    first, chat = turn(page, "What's this?"), ask(image(shown), "What's this?")
    answer = first.locator(".answer").text_content()
    assert answer.strip() == locked.say(chat).strip()
    expect(first.locator("figcaption")).to_contain_text("28 tokens, 0 cached")

    second, chat = turn(page, "Why?"), [*chat, say("assistant", answer.strip()), *ask("Why?")]
    assert second.locator(".answer").text_content().strip() == locked.say(chat).strip()
    expect(second.locator(".cost")).not_to_contain_text(" 0 cached")
    prompt = locked.http.post("/tokenize", json={"messages": chat}).json()["prompt"]
    assert second.locator(".prompt pre").text_content() == prompt

    first.get_by_text("As curl").press("Enter")
    expect(command := first.locator(".curl pre")).to_contain_text("curl")
    assert KEY not in command.text_content()
    env = os.environ | {"FOVEAL_API_KEY": KEY, "no_proxy": "*"}
    done = subprocess.run("sh", input=command.text_content().encode(), env=env, capture_output=True)
    assert done.stdout.endswith(b"data: [DONE]\n\n")


def test_a_pdfs_pages_are_counted(page):
    shorten(page, 2)
    give(page, "drop", document([picture(1), picture(2)]), "application/pdf")
    expect(turn(page, "Read.").locator("figcaption")).to_contain_text("2 images, 56 tokens")


def answer_with(page, text, ending):
    event = {"choices": [{"delta": {"content": text}}]}
    page.route(
        "**/v1/chat/*", lambda route: route.fulfill(body=f"data: {json.dumps(event)}\n\n{ending}")
    )


@pytest.mark.parametrize(
    ("ending", "message"),
    [("", "connection was lost"), ('data: {"error": {"message": "<b>No.</b>"}}\n\n', "<b>No.</b>")],
)
def test_markup_stays_text_and_half_an_answer_says_so(page, ending, message):
    markup = "<img src=x onerror=alert(1)>" + "w" * 200
    answer_with(page, markup, ending)
    last = turn(page, "<i>Hi</i>")
    expect(last.locator(".answer")).to_have_text(markup)
    expect(last.locator(".cost")).to_contain_text(message)
    assert last.locator("img, b, i").count() == 0
    expect(page.get_by_label("Question")).to_have_value("<i>Hi</i>")


def test_a_bad_picture_is_named_and_can_be_removed(page):
    give(page, "drop", b"<html>")
    expect(turn(page, "This?").locator(".cost")).to_contain_text("an HTML page")
    page.get_by_role("button", name="Remove a").press("Enter")
    expect(page.locator("#pending li")).to_have_count(0)


def test_an_answer_can_be_stopped(page, locked):
    with paused(locked.engine):
        page.keyboard.type("Hello.\n")
        page.get_by_role("button", name="Stop").press("Enter")
        expect(page.locator(".cost")).to_have_text("Stopped.")
