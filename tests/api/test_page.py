"""The page at the root, in a real Chromium. The tests share one browser and one server."""

import io
import json
import os
import re
import shutil

import pillow_heif
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.page.user import (
    KEY,
    attach,
    begin_turn,
    button,
    choose,
    copied,
    curl_of,
    finished,
    give,
    open_chat,
    question_box,
    reload,
    run_curl,
    scripted_model,
    shorten,
    turn,
    unlock,
    wait_for_stored_drafts,
    wait_for_stored_files,
    wait_until_uncovered,
)
from tests.helpers import ROOT, ask, document, encoded, image, picture, say, video
from tests.servers import Server, paused

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Debian's chromium"),
]
TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)

LONG_ANSWER = "line\n" * 60
PNG = encoded(picture())


@pytest.fixture(scope="module")
def locked(tiny_model):
    keys = ["--api-key", "sesame", KEY]  # httpx can send only the first
    with Server(tiny_model, *keys, "--max-model-len", 400, api_key="sesame") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def blank(browser, locked):
    """A tab on a phone's screen, in a browser that has kept nothing."""
    faults = []
    urls = []
    with browser.new_context(viewport={"width": 360, "height": 640}) as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("request", lambda request: urls.append(request.url))
        page = context.new_page()
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("main").evaluate("main => main.scrollWidth") <= 360
    assert not faults
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in urls)


@pytest.fixture
def page(blank, locked):
    unlock(blank, locked.url)
    return blank


@pytest.fixture
def model(page):
    with scripted_model(page) as scripted:
        yield scripted


def texts_of(request):
    """Returns each message's role and its texts."""
    summary = []
    for message in request["messages"]:
        content = message["content"]
        if isinstance(content, list):
            content = " ".join(part.get("text", "[file]") for part in content)
        summary.append(f"{message['role']}: {content}")
    return summary


# Asking


def test_a_picture_is_asked_about_twice(page, locked):
    shown = picture(4)
    shorten(page, 12)
    give(page, "drop", encoded(shown))
    first = turn(page, "What's this?")
    chat = ask(image(shown), "What's this?")
    answer = copied(page, first.locator(".copy"))
    assert answer == locked.say(chat).strip()
    expect(first.locator("figcaption")).to_contain_text("28 tokens, 0 cached")

    second = turn(page, "Why?")
    chat += [say("assistant", answer), *ask("Why?")]
    assert copied(page, second.locator(".copy")) == locked.say(chat).strip()
    expect(second.locator(".cost")).not_to_contain_text(" 0 cached")
    prompt = locked.http.post("/tokenize", json={"messages": chat}).json()["prompt"]
    assert second.locator(".prompt pre").text_content() == prompt


def test_a_double_click_asks_once_and_stops_once(page, model):
    question_box(page).fill("One?")
    button(page, "Ask").dblclick(delay=30)
    model.wait_for_request(1)
    model.write("Half")
    expect(page.locator(".answer")).to_have_text("Half")

    question_box(page).fill("Not yet")
    button(page, "Stop").dblclick(delay=30)
    expect(finished(page.locator("article")).locator(".cost")).to_contain_text("Stopped")
    expect(question_box(page)).to_have_value("Not yet")
    assert len(model.requests) == 1


def test_a_turn_stopped_at_once_has_its_cost_and_sends_no_empty_answer(page, locked):
    with paused(locked.engine):
        first = begin_turn(page, "Hello.")
        button(page, "Stop").click()
        count = locked.http.post("/tokenize", json={"messages": ask("Hello.")}).json()["count"]
        expect(first.locator(".cost")).to_contain_text(f"Stopped · {count} prompt tokens")
        expect(first.locator(".prompt pre")).to_contain_text("Hello.")
    shorten(page, 2)
    with page.expect_request("**/chat/completions") as sent:
        turn(page, "Again.")
    assert texts_of(sent.value.post_data_json) == ["user: Hello. Again."]


def test_a_turn_stopped_halfway_shows_its_cost_and_its_prompt(page, model):
    attach(page, {"a.png": PNG})
    article = model.ask("This?")
    model.write("Half")
    expect(article.locator(".answer")).to_have_text("Half")
    button(page, "Stop").click()
    cost = r"Stopped · 9 prompt tokens, 0 cached · first token in .* · 3 written in"
    expect(article.locator(".cost")).to_contain_text(re.compile(cost))
    expect(article.locator("figcaption")).to_contain_text("28 tokens, 0 cached")
    article.get_by_text("Rendered prompt").click()
    expect(article.locator(".prompt pre")).to_contain_text("This?")
    assert model.requests[0]["stream_options"]["continuous_usage_stats"]


def test_the_chosen_model_is_asked_and_remembered(page, model):
    capabilities = {"first": "completion", "embedder": "embedding", "second": "completion"}
    cards = [{"id": name, "capabilities": [one]} for name, one in capabilities.items()]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))
    reload(page)
    expect(page.locator("#model option")).to_have_text(["first", "second"])
    page.get_by_label("Model").select_option("second")
    reload(page)
    model.ask("Who?")
    assert model.requests[0]["model"] == "second"


def test_curl_gives_the_same_answer_for_pasted_and_chosen_files(page, tmp_path):
    (tmp_path / "it's.png").write_bytes(PNG)
    attach(page, {"it's.png": PNG})
    give(page, "drop", encoded(picture(3)), name="it's.png")  # from another folder
    give(page, "paste", encoded(picture(1)), name="image.png")
    give(page, "paste", encoded(picture(2)), name="image.png")
    shorten(page, 12)
    with page.expect_request("**/chat/completions") as sent:
        article = turn(page, "What's new?")
    command = curl_of(article).replace('"max_tokens":1024', '"max_tokens":12,"ignore_eos":true')
    assert run_curl(command, tmp_path).strip() == copied(page, article.locator(".copy"))

    parts = sent.value.post_data_json["messages"][0]["content"][:4]
    contents = [part["image_url"]["url"].partition(",")[2] for part in parts]
    assert [content in command for content in contents] == [False, True, True, True]
    assert KEY not in command


# Files


def test_each_file_has_its_preview_its_name_and_its_own_cost(page):
    heic = io.BytesIO()
    pillow_heif.from_pillow(picture()).save(heic)
    files = {
        "pages.tif": document([picture(1), picture(2), picture(3)], "TIFF"),
        "pages.pdf": document([picture(1), picture(2)]),
        "IMG_20240101_a_long_name_from_a_phone.HEIC": heic.getvalue(),
        "clip.mp4": video(20),
    }
    shorten(page, 2)
    attach(page, files)
    last = turn(page, "These?")
    costs = ["3 pages, 84 tokens", "2 pages, 56 tokens", "28 tokens", "2 frames, 8 tokens"]
    expect(last.locator(".note")).to_have_text([re.compile(f"^{cost}") for cost in costs])
    for preview in last.locator("img").all():
        expect(preview).not_to_have_js_property("naturalWidth", 0)


def test_a_file_that_is_still_being_read_goes_with_the_question(page, model):
    page.evaluate("""() => {
      const read = FileReader.prototype.readAsDataURL;
      FileReader.prototype.readAsDataURL = function (file) {
        window.finishReading = () => read.call(this, file);
      };
    }""")
    choose(page, {"large.png": PNG})
    begin_turn(page, "This?")
    page.evaluate("finishReading()")
    model.wait_for_request(1)
    assert texts_of(model.requests[0]) == ["user: [file] This?"]
    expect(page.locator("#pending li")).to_have_count(0)


def test_a_bad_file_is_named_and_comes_back_with_the_question(page):
    attach(page, {"good.png": PNG, "cut.png": PNG[:200], "saved.png": b"<html>"})
    notes = page.locator("#pending .failed .note")
    expect(notes).to_contain_text(["cut.png: the PNG file is", "saved.png: the data is an HTML"])
    expect(notes.last).not_to_contain_text("link")
    button(page, "Remove saved.png").click()
    expect(turn(page, "These?").locator(".cost")).to_contain_text("cut.png: the PNG file is")
    expect(question_box(page)).to_have_value("These?")
    button(page, "Remove cut.png").press("Enter")
    expect(page.locator("#pending .name")).to_have_text(["good.png"])


def test_a_bad_file_comes_back_when_its_question_was_stopped(page):
    page.route("**/chat/completions", lambda _: None)  # so that Stop comes before the refusal
    attach(page, {"cut.png": PNG[:200]})
    article = begin_turn(page, "One?")
    button(page, "Stop").click()
    expect(question_box(page)).to_have_value("One?")
    expect(article.locator(".cost")).to_contain_text("cut.png: the PNG file is")

    # This time, only the next question brings the refusal.
    page.route("**/tokenize", lambda route: route.abort())
    begin_turn(page, "")
    button(page, "Stop").click()
    expect(finished(article).locator(".cost")).to_contain_text("Stopped")
    page.unroute("**/chat/completions")
    begin_turn(page, "Two?")
    expect(question_box(page)).to_have_value("One?\nTwo?")
    button(page, "Remove cut.png").click()
    shorten(page, 2)
    button(page, "Ask").click()
    expect(page.locator(".cost")).to_contain_text("2 written")


def test_removing_a_picture_cancels_its_count(page):
    page.route("**/tokenize", lambda _: None)
    with page.expect_request("**/tokenize"):
        give(page, "drop", PNG)
    with page.expect_event("requestfailed") as failed:
        button(page, "Remove a").click()
    assert failed.value.url.endswith("/tokenize")


# Failures


def test_a_wrong_key_is_called_wrong_beside_its_box(blank, locked):
    blank.goto(locked.url)
    box = blank.get_by_label("This server needs its API key")
    for key in ("ключ", "sesame\x01", "other"):
        box.fill(key)
        expect(blank.locator("#unlock")).not_to_contain_text("wrong")
        button(blank, "Use key").click()
        expect(blank.locator("#unlock")).to_contain_text("That key is wrong.")
    blank.reload()
    expect(box).to_be_focused()
    refusal = turn(blank, "Hello.").locator(".cost")
    expect(refusal).to_have_text("The server needs its API key. Enter it, and ask again.")


def test_a_late_refusal_of_an_earlier_key_does_not_bring_its_box_back(blank, locked):
    blank.goto(locked.url)
    box = blank.get_by_label("This server needs its API key")
    expect(box).to_be_focused()
    held = []
    blank.route("**/v1/models", lambda route: held.append(route), times=1)
    for key in ("other", KEY):
        box.fill(key)
        box.press("Enter")
    expect(question_box(blank)).to_be_focused()
    with blank.expect_response(lambda response: response.ok):
        held[0].continue_()
    expect(box).to_be_hidden()
    expect(blank.locator("#wrong-key")).to_be_empty()


def test_a_failed_question_comes_back_with_a_reason_in_the_pages_words(page):
    reason = page.locator(".failed .cost")
    question_box(page).fill("word " * 500)
    button(page, "Ask").click()
    expect(reason).to_contain_text(re.compile("^The prompt has .* start a new chat"))

    question_box(page).fill("Hello.")
    page.route("**/v1/chat/*", lambda route: route.fulfill(status=413, body="<html>"), times=1)
    question_box(page).press("Enter")
    expect(reason).to_contain_text("too large for the server")
    page.route("**/v1/chat/*", lambda route: route.abort(), times=1)
    question_box(page).press("Enter")
    expect(reason).to_contain_text("cannot be reached")

    shorten(page, 2)
    question_box(page).press("Enter")
    expect(page.locator(".cost")).to_contain_text("2 written")
    expect(page.locator(".question")).to_have_text("Hello.")


def test_half_an_answer_says_so_and_stays_in_the_chat(page, model):
    article = model.ask("<i>Hi</i>")
    model.write("w" * 200)
    model.hang_up()
    expect(finished(article).locator(".cost")).to_contain_text("connection was lost")
    expect(article.locator(".answer")).to_have_text("w" * 200)

    second = model.ask("Other?")
    expect(page.locator(".question")).to_have_text(["<i>Hi</i>", "Other?"])
    assert texts_of(model.requests[1])[1] == f"assistant: {'w' * 200}"
    model.send(json.dumps({"error": {"message": "<b>No.</b>"}}))
    expect(second.locator(".cost")).to_have_text("<b>No.</b>")
    assert page.locator("article").locator("b, i").count() == 0


# Markdown


def test_an_answer_is_markdown_while_it_streams_and_after_a_reload(page, model):
    article = model.ask("Prices?")
    model.write(f"| Item | Price |\n| --- | --: |\n| **Tea** | 3 |\n\n```sh\n{'x' * 200} < y")
    expect(article.locator("td")).to_have_text(["Tea", "3"])
    model.write("\n```\nDone.")
    model.end()
    expect(finished(article).locator(".answer > p")).to_have_text("Done.")
    reload(page)
    expect(article.locator("td strong")).to_have_text("Tea")
    expect(article.locator("td").last).to_have_css("text-align", "right")
    expect(article.locator("pre code")).to_have_text(f"{'x' * 200} < y")

    page.route("**/markdown", lambda route: route.abort())
    expect(model.turn("More?", "**Plain**").locator(".answer")).to_have_text("**Plain**")


def test_an_answer_runs_no_script_and_loads_no_address(page, model, locked):
    address = f"{locked.url}/bait"
    lines = [
        f"<img src={address} onerror=alert(1)><script>alert(1)</script>",
        f"![picture]({address}) [link]({address}) <{address}> [script](javascript:alert(1))",
    ]
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    answer = model.turn("Hi.", "\n\n".join(["*Here:*", *lines])).locator(".answer")
    expect(answer.locator("p")).to_have_text(["Here:", *lines])
    assert answer.locator(":not(p, em)").count() == 0
    assert address not in urls

    # The policy would stop such markup even if it got in.
    blocked = answer.evaluate(
        """(answer, markup) => new Promise((resolve) => {
          const directives = [];
          document.addEventListener("securitypolicyviolation", (event) => {
            directives.push(event.effectiveDirective);
            if (directives.length === 2) resolve(directives.sort());
          });
          answer.innerHTML = markup;
        })""",
        lines[0],
    )
    assert blocked == ["img-src", "script-src-attr"]


# The view


def test_the_view_follows_an_answer_when_a_picture_is_attached(page, model):
    article = model.ask("One?")
    model.write(LONG_ANSWER)
    expect(article.locator(".answer")).to_contain_text("line")
    attach(page, {"a.png": PNG})
    model.write(f"{LONG_ANSWER}last")
    expect(article.locator(".answer")).to_contain_text("last")
    wait_until_uncovered(article.get_by_text("As curl"))


def test_a_reader_who_scrolls_up_stays_there_and_sees_the_thinking(page, model):
    article = model.ask("One?")
    model.write("Hm.", "reasoning_content")
    model.write(LONG_ANSWER)
    expect(article.locator(".answer")).to_contain_text("line")
    wait_until_uncovered(article.get_by_text("As curl"))
    page.mouse.move(180, 200)
    page.mouse.wheel(0, -9000)
    wait_until_uncovered(article.locator(".question"))
    model.write(LONG_ANSWER)
    model.end()
    finished(article)
    wait_until_uncovered(article.locator(".question"))
    article.get_by_text("Thinking").click()
    expect(page.get_by_text("Hm.")).to_be_visible()


def test_ask_stays_in_view_with_many_files_over_a_phones_keyboard(page):
    page.set_viewport_size({"width": 360, "height": 360})
    attach(page, {f"{number}.png": PNG for number in range(6)})
    expect(button(page, "Ask")).to_be_in_viewport(ratio=1)
    wait_until_uncovered(button(page, "Ask"))


def test_a_new_file_or_a_bad_one_comes_into_view_in_a_long_list(page):
    photos = {f"{number}.png": PNG for number in range(6)}
    attach(page, photos)
    expect(page.locator("#pending .name").last).to_be_in_viewport()
    choose(page, {"bad.png": b"junk"} | photos)
    expect(page.locator("#pending .failed .name")).to_be_in_viewport()


def test_focus_stays_visible_in_a_long_chat(page, model):
    for number in range(4):
        model.turn(f"{number}?", "line\n" * (number + 2))
    for key in ["Shift+Tab"] * 12 + ["Tab"] * 12:
        page.keyboard.press(key)
        wait_until_uncovered(page.locator(":focus"))
    expect(question_box(page)).to_be_focused()


# Kept chats


def test_a_reload_keeps_a_streaming_answer_the_draft_and_its_files(page, model):
    attach(page, {"asked.png": PNG})
    article = model.ask("First?")
    attach(page, {"waiting.png": encoded(picture(1))})
    wait_for_stored_files(page, 2)
    question_box(page).press_sequentially("Second")
    model.write(f"{LONG_ANSWER}last")
    expect(article.locator(".answer")).to_contain_text("last")
    reload(page)
    expect(article.locator(".answer")).to_contain_text("last")
    expect(article.locator(".cost")).to_contain_text("Stopped")
    expect(article.locator(".prompt pre")).to_contain_text("First?")
    expect(question_box(page)).to_have_value("Second")
    expect(page.locator("#pending")).to_contain_text("28 tokens")
    wait_until_uncovered(article.get_by_text("As curl"))

    model.ask("?")
    assert texts_of(model.requests[1]) == [
        "user: [file] First?",
        f"assistant: {LONG_ANSWER}last",
        "user: [file] Second?",
    ]
    assert model.requests[1]["messages"][0] == model.requests[0]["messages"][0]


def test_two_tabs_keep_their_chats_even_when_both_go_on_with_one(page, model, locked):
    model.turn("First tab?", "One.")
    other = page.context.new_page()
    unlock(other, locked.url)
    model.turn("Second tab?", "Two.", other)
    reload(page)
    expect(page.locator(".question")).to_have_text(["First tab?"])

    open_chat(other, "First tab?")
    model.turn("Left?", "L.", page)
    model.turn("Right?", "R.", other)
    reload(page)
    reload(other)
    expect(page.locator(".question")).to_have_text(["First tab?", "Left?"])
    expect(other.locator(".question")).to_have_text(["First tab?", "Right?"])
    button(page, "Chats").click()
    expect(page.locator("#chats .title")).to_have_text(["First tab?", "First tab?", "Second tab?"])


def begin_new_chat(page):
    button(page, "New chat").click()
    wait_for_stored_drafts(page, ["", "Mine"])


@pytest.mark.parametrize("leave", [reload, begin_new_chat])
def test_a_draft_is_kept_when_another_tab_types_over_it(page, model, locked, leave):
    question_box(page).fill("Mine")
    wait_for_stored_drafts(page, ["Mine"])
    other = page.context.new_page()
    unlock(other, locked.url)
    open_chat(other, "Mine")
    question_box(other).clear()
    model.turn("Theirs?", "Yes.", other)
    wait_for_stored_drafts(other, [""])
    leave(page)
    open_chat(page, "Mine")
    expect(question_box(page)).to_have_value("Mine")
    open_chat(page, "Theirs?")


def test_a_tab_opens_what_another_added_and_cannot_delete_it_there(page, model, locked):
    def wait_until_saved(tab, draft):
        question_box(tab).fill(draft)
        wait_for_stored_drafts(tab, [draft])

    model.turn("One?", "Yes.")
    wait_until_saved(page, "Tw")
    other = page.context.new_page()
    unlock(other, locked.url)
    open_chat(other, "One?")
    model.turn("o?", "No.", other)
    wait_until_saved(other, "Twice")
    open_chat(page, "One?")
    expect(page.locator(".answer")).to_have_text(["Yes.", "No."])

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Chats").click()
    button(page, "Delete One?").click()
    wait_for_stored_drafts(page, [])
    reload(other)
    expect(other.locator(".answer")).to_have_text(["Yes.", "No."])


# All the keys come in one task, so no timer can fire between them.
TYPE_AND_COUNT_WRITES = """(box, text) => {
  let numWrites = 0;
  const put = IDBObjectStore.prototype.put;
  IDBObjectStore.prototype.put = function (...values) {
    numWrites++;
    return put.apply(this, values);
  };
  for (const character of text) {
    box.value += character;
    box.dispatchEvent(new Event("input"));
  }
  window.countWrites = () => numWrites;
}"""


def test_typing_is_saved_in_one_write_and_a_reload_loses_none_of_it(page):
    question_box(page).evaluate(TYPE_AND_COUNT_WRITES, "Draft")
    wait_for_stored_drafts(page, ["Draft"])
    assert page.evaluate("countWrites()") == 1
    for text in ("Changed", ""):
        question_box(page).fill(text)
        reload(page)
        expect(question_box(page)).to_have_value(text)


def test_new_chat_loses_nothing_and_a_chat_can_be_deleted(page, model):
    article = model.ask("Old?")
    model.write("Half")
    expect(article.locator(".answer")).to_have_text("Half")
    attach(page, {"a.png": PNG})
    question_box(page).fill("Unsent")
    button(page, "New chat").click()
    expect(page.locator("article, #pending li")).to_have_count(0)
    model.turn("New?", "Yes.")
    assert texts_of(model.requests[1]) == ["user: New?"]

    open_chat(page, "Old?")
    expect(page.locator(".answer")).to_have_text("Half")
    expect(question_box(page)).to_have_value("Unsent")
    expect(page.locator("#pending")).to_contain_text("28 tokens")

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Chats").click()
    button(page, "Delete Old?").click()
    expect(page.locator("#chats .title")).to_have_text(["New?"])
    reload(page)
    expect(page.locator("article")).to_have_count(0)
    wait_for_stored_files(page, 0)


SAVE_AS_RELEASED = """(turns) => new Promise((resolve) => {
  const opening = indexedDB.open("foveal");
  opening.onupgradeneeded = () => opening.result.createObjectStore("chat").put(turns, "turns");
  opening.onsuccess = () => resolve(opening.result.close());
})"""


def test_a_chat_saved_by_the_release_opens_whole(blank, locked):
    turns = json.loads((ROOT / "tests/release/chat-182456a.json").read_text())
    blank.goto(f"{locked.url}/health")
    blank.evaluate(SAVE_AS_RELEASED, turns)
    unlock(blank, locked.url)
    reload(blank)
    for article, saved in zip(blank.locator("article").all(), turns, strict=True):
        expect(article.locator(".question")).to_have_text(saved["question"])
        expect(article.locator(".answer")).to_have_text(saved["answer"])
        expect(article.locator(".cost")).to_have_text(saved["cost"])
        expect(article.locator(".prompt pre")).to_have_text(saved["prompt"])
        expect(article.locator(".note")).to_have_text([file["cost"] for file in saved["files"]])
    expect(blank.locator("article img")).to_have_attribute("src", turns[0]["files"][0]["preview"])

    with scripted_model(blank) as model:
        model.turn("More?", "No.")
    first_part = model.requests[0]["messages"][0]["content"][0]
    assert first_part["image_url"] == {"url": turns[0]["files"][0]["url"], "detail": "low"}
    button(blank, "Chats").click()
    expect(blank.locator("#chats .title")).to_have_text([turns[0]["question"]])


def test_a_full_browser_says_so_and_names_the_file_that_it_lost(blank, locked):
    quota = {"origin": locked.url, "quotaSize": 300_000}
    blank.context.new_cdp_session(blank).send("Storage.overrideQuotaForOrigin", quota)
    unlock(blank, locked.url)
    question_box(blank).fill("Kept")
    attach(blank, {"large.png": PNG + os.urandom(600_000)})
    expect(blank.locator("#unsaved")).to_contain_text("storage is full")
    with blank.expect_event("dialog") as asked:
        blank.once("dialog", lambda dialog: dialog.accept())
        reload(blank)
    assert asked.value.type == "beforeunload"
    expect(blank.locator("#problem")).to_contain_text("did not keep large.png")
    expect(question_box(blank)).to_have_value("Kept")


def test_a_browser_without_storage_says_so_and_keeps_chats_in_the_tab(blank, locked):
    blank.add_init_script("""
      for (const name of ["indexedDB", "sessionStorage"]) {
        Object.defineProperty(window, name, {
          get() { throw new DOMException("Access is denied.", "SecurityError"); },
        });
      }""")
    unlock(blank, locked.url)
    with scripted_model(blank) as model:
        model.turn("Kept?", "Here.")
    expect(blank.locator("#unsaved")).to_contain_text("does not let the page keep chats")
    button(blank, "New chat").click()
    open_chat(blank, "Kept?")
    expect(blank.locator(".answer")).to_have_text("Here.")
