"""What a user does on the page, and a model that writes only when a test tells it to."""

import base64
import json
import os
import queue
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.helpers import wait_until
from tests.servers import site

KEY = "sésame-ключ"
_TRANSFER = """([kind, name, data, type]) => {
  const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt());
  const transfer = new DataTransfer();
  transfer.items.add(new File([bytes], name, { type }));
  const options = { bubbles: true, dataTransfer: transfer, clipboardData: transfer };
  document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""
_COUNT_STORED_FILES = """() => new Promise((resolve) => {
  indexedDB.open("foveal").onsuccess = ({ target }) => {
    const counting = target.result.transaction("files").objectStore("files").count();
    counting.onsuccess = () => resolve(counting.result);
  };
})"""
_READ_STORED_DRAFTS = """() => new Promise((resolve) => {
  indexedDB.open("foveal").onsuccess = ({ target }) => {
    const reading = target.result.transaction("chats").objectStore("chats").getAll();
    reading.onsuccess = () => resolve(reading.result.map((chat) => chat.draft.text).sort());
  };
})"""
# Says whether the middle of the element's top and bottom edges can be seen.
_IS_UNCOVERED = """(element) => {
  const { left, width, top, bottom } = element.getBoundingClientRect();
  const isSeenAt = (y) => element.contains(document.elementFromPoint(left + width / 2, y));
  return isSeenAt(top + 2) && isSeenAt(bottom - 2);
}"""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def question_box(page):
    return page.get_by_label("Question")


def unlock(page, url):
    page.goto(url)
    expect(page.get_by_label("This server needs its API key")).to_be_focused()
    page.keyboard.type(f"{KEY}\n")
    expect(question_box(page)).to_be_focused()


def reload(page):
    page.reload()
    expect(page.locator("#model")).not_to_be_empty()


def give(page, kind, data, media_type="image/png", name="a"):
    """Drops or pastes a file."""
    count = page.locator("#pending li").count()
    page.evaluate(_TRANSFER, [kind, name, base64.b64encode(data).decode(), media_type])
    expect(page.locator("#pending li")).to_have_count(count + 1)


def choose(page, files):
    with page.expect_file_chooser() as chooser:
        page.locator("#add").click()
    listed = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    chooser.value.set_files(listed)


def attach(page, files):
    """Chooses files, and waits until they are counted."""
    choose(page, files)
    expect(page.locator("#pending .name")).to_have_text(list(files))
    expect(page.locator("#pending")).not_to_contain_text("Reading")
    expect(page.locator("#pending")).not_to_contain_text("Counting")


def begin_turn(page, question):
    count = page.locator("article:not(.failed)").count()
    question_box(page).press_sequentially(f"{question}\n")
    return page.locator("article").nth(count)


def finished(article):
    expect(article).to_have_attribute("aria-busy", "false")
    return article


def turn(page, question):
    return finished(begin_turn(page, question))


def copied(page, copy_button):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("navigator.clipboard.writeText('')")
    copy_button.click()
    return wait_until(lambda: page.evaluate("navigator.clipboard.readText()"))


def curl_of(article):
    article.get_by_text("As curl").press("Enter")
    return copied(article.page, article.locator(".curl button"))


def run_curl(command, folder):
    """Returns the answer that the command streams."""
    env = os.environ | {"FOVEAL_API_KEY": KEY, "no_proxy": "*"}
    done = subprocess.run("sh", input=command, env=env, cwd=folder, capture_output=True, text=True)
    assert done.stdout.endswith("data: [DONE]\n\n"), done.stdout + done.stderr
    lines = [line for line in done.stdout.split("\n") if line.startswith("data: {")]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    return "".join(delta.get("content") or "" for delta in deltas)


def open_chat(page, title):
    button(page, "Chats").click()
    page.locator("#chats .open", has_text=title).click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def wait_until_uncovered(element):
    wait_until(lambda: element.evaluate(_IS_UNCOVERED))


def wait_for_stored_files(page, count):
    wait_until(lambda: page.evaluate(_COUNT_STORED_FILES) == count)


def wait_for_stored_drafts(page, texts):
    wait_until(lambda: page.evaluate(_READ_STORED_DRAFTS) == texts)


def shorten(page, length):
    """Makes the real model's answers this many tokens long."""

    def change(route):
        body = route.request.post_data_json | {"max_tokens": length, "ignore_eos": True}
        route.continue_(post_data=json.dumps(body))

    page.route("**/v1/chat/completions", change)


class ScriptedModel:
    """Streams what a test writes. Every other request of the page's goes to the real server."""

    def __init__(self, page):
        self.page = page
        self.requests = []
        self._streams = []

    def respond(self, handler):
        stream = queue.SimpleQueue()
        self._streams.append(stream)
        self.requests.append(json.loads(handler.body))
        return 200, {"Content-Type": "text/event-stream"}, iter(stream.get, None)

    def wait_for_request(self, number):
        # Playwright passes a request on only during one of its own calls.
        wait_until(lambda: self.page.evaluate("true") and len(self.requests) >= number)

    def ask(self, question, page=None):
        """Asks, and returns the turn once its request has arrived."""
        number = len(self.requests) + 1
        article = begin_turn(page or self.page, question)
        self.wait_for_request(number)
        return article

    def send(self, event):
        self._streams[-1].put(f"data: {event}\n\n".encode())

    def write(self, text, field="content"):
        usage = {"prompt_tokens": 9, "completion_tokens": 3}
        usage["prompt_tokens_details"] = {"cached_tokens": 0}
        self.send(json.dumps({"choices": [{"delta": {field: text}}], "usage": usage}))

    def end(self):
        self.send("[DONE]")
        self.hang_up()

    def hang_up(self):
        for stream in self._streams:
            stream.put(None)

    def turn(self, question, answer, page=None):
        article = self.ask(question, page)
        self.write(answer)
        self.end()
        return finished(article)


@contextmanager
def scripted_model(page):
    model = ScriptedModel(page)
    with site(model.respond) as url:
        page.context.route("**/v1/chat/completions", lambda route: route.continue_(url=url))
        try:
            yield model
        finally:
            model.hang_up()
