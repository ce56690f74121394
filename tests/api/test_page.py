"""The page at the root, in a real Chromium."""

import base64
import io
import json
import os
import shutil
import subprocess

import pillow_heif
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import ask, document, encoded, image, picture, say, video
from tests.servers import Server, paused

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Debian's chromium"),
]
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
def test_a_picture_is_asked_about_twice(page, locked, kind, tmp_path):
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
    (tmp_path / "a").write_bytes(encoded(shown))
    script = command.text_content().encode()
    assert len(script) < 600
    done = subprocess.run("sh", input=script, env=env, capture_output=True, cwd=tmp_path)
    assert done.stdout.endswith(b"data: [DONE]\n\n")


def test_a_pdfs_pages_are_counted(page):
    shorten(page, 2)
    give(page, "drop", document([picture(1), picture(2)]), "application/pdf")
    expect(turn(page, "Read.").locator("figcaption")).to_contain_text("2 pages, 56 tokens")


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
        expect(page.get_by_role("button", name="Ask")).to_be_visible()
    shorten(page, 2)
    expect(turn(page, "Again.").locator(".prompt pre")).to_contain_text("Hello.")


def attach(page, files):
    listed = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    page.locator("#files").set_input_files(listed)
    expect(page.locator("#pending li")).to_have_count(len(files))
    expect(page.locator("#pending")).not_to_contain_text("Counting")


def test_each_file_has_its_preview_its_name_and_its_own_cost(page):
    pillow_heif.from_pillow(picture()).save(heic := io.BytesIO())
    files = {
        "pages.tif": document([picture(1), picture(2), picture(3)], "TIFF"),
        "IMG_20240101_a_long_name_from_a_phone.HEIC": heic.getvalue(),
        "clip.mp4": video(20),
    }
    shorten(page, 2)
    attach(page, files)
    expect(page.locator("#pending .name")).to_have_text(list(files))
    last = turn(page, "These?")
    costs = ["3 pages, 84 tokens", "28 tokens", "2 parts, 8 tokens"]
    assert [
        text.split(" tokens")[0] + " tokens" for text in last.locator(".note").all_inner_texts()
    ] == costs
    assert (
        last.locator("img").evaluate_all("all => all.map(img => img.naturalWidth > 0)")
        == [True] * 3
    )


def test_the_damaged_one_of_several_files_is_named(page):
    attach(page, {"good.png": encoded(picture()), "cut.png": encoded(picture())[:200]})
    expect(page.locator("#pending .failed .note")).to_contain_text("cut.png: the PNG file is")
    expect(turn(page, "These?").locator(".cost")).to_contain_text("cut.png: the PNG file is")


def test_removing_a_picture_cancels_its_count(page):
    page.route("**/tokenize", lambda _: None)
    with page.expect_request("**/tokenize"):
        give(page, "drop", encoded(picture()))
    with page.expect_event("requestfailed") as failed:
        page.get_by_role("button", name="Remove a").click()
    assert failed.value.url.endswith("/tokenize")


def test_a_chat_outlives_a_reload_and_its_answer_can_be_copied(page):
    shorten(page, 6)
    give(page, "drop", encoded(picture()))
    answer = turn(page, "First?").locator(".answer").text_content()
    page.reload()
    expect(page.locator("#model")).not_to_be_empty()
    assert page.locator(".answer").text_content() == answer
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator(".copy").click()
    expect(page.locator(".copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == answer.strip()
    page.get_by_label("Question").focus()
    expect(turn(page, "Second?").locator(".prompt pre")).to_contain_text("First?")


def test_the_chosen_model_is_asked_and_remembered(page):
    capabilities = {"first": "completion", "embedder": "embedding", "second": "completion"}
    cards = [{"id": name, "capabilities": [one]} for name, one in capabilities.items()]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))
    page.reload()
    expect(page.locator("#model option")).to_have_text(["first", "second"])
    page.get_by_label("Model").select_option("second")
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("second")
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.type("Who?\n")
    assert sent.value.post_data_json["model"] == "second"


def test_a_reader_who_scrolls_up_stays_there_and_sees_the_thinking(page):
    deltas = [{"reasoning_content": "Hm."}, {"content": "line\n" * 99}]
    usage = {
        "prompt_tokens": 1,
        "completion_tokens": 1,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    events = [json.dumps({"choices": [{"delta": delta}], "usage": usage}) for delta in deltas]
    body, held = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]), []
    page.route("**/v1/chat/*", lambda route: route.fulfill(body=body))
    turn(page, "One.").get_by_text("Thinking").click()
    expect(page.get_by_text("Hm.")).to_be_visible()
    page.route("**/v1/chat/*", lambda route: held.append(route))
    page.get_by_label("Question").fill("Two.")
    page.keyboard.press("Enter")
    expect(page.locator(".cost").last).to_contain_text("Looking")
    expect(page.get_by_role("button", name="New chat")).to_be_in_viewport()
    page.evaluate("scrollBy(0, -40)")
    place = page.evaluate("scrollY")
    held[0].fulfill(body=body)
    expect(page.locator("article").last).to_have_attribute("aria-busy", "false")
    assert page.evaluate("scrollY") == place > 0


def test_the_draft_is_kept_while_the_server_is_down_and_sent_after_its_restart(browser, tiny_model):
    with browser.new_context() as context:
        with Server(tiny_model) as server:
            (page := context.new_page()).goto(server.url)
            expect(page.locator("#model")).to_have_text(server.model)
        expect(turn(page, "Hello.").locator(".cost")).to_contain_text("cannot be reached")
        expect(page.get_by_label("Question")).to_have_value("Hello.")
        with Server(tiny_model, port=server.url.rpartition(":")[2]):
            shorten(page, 2)
            page.keyboard.press("Enter")
            expect(page.locator(".cost")).to_contain_text("2 written")
