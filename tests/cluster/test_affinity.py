import pytest

from foveal.api.openai import chat, completions, responses
from foveal.cluster.affinity import AffinityTable, affinity_key
from tests.helpers import ask, image, say

URL = "https://example.com/a.png"


def key_of(route, **body):
    parsed = route.ROUTE.read(body)
    return affinity_key(parsed.request.source if route is responses else parsed.source)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (chat, {"messages": [say("system", "Hi."), *ask("See.", image(URL)), *ask(image("b"))]}),
        (chat, {"messages": ask({"type": "file", "file": {"file_data": URL}})}),
        (responses, {"input": ask({"type": "input_image", "image_url": URL})}),
        (responses, {"input": ask({"type": "input_file", "file_data": URL})}),
    ],
)
def test_the_first_image_gives_the_same_key_in_every_wire_format(route, body):
    assert key_of(route, **body) == key_of(chat, messages=ask(image(URL)))
    assert key_of(route, **body) != key_of(chat, messages=ask(image("b")))


def test_a_request_without_images_has_no_key():
    assert key_of(chat, messages=ask("Hi.")) is None
    assert key_of(completions, prompt="Hi.") is None


def test_a_picture_goes_to_the_idlest_and_stays_until_that_is_swamped_or_gone():
    table = AffinityTable()
    assert table.choose(b"cat", {"a": 1, "b": 0}) == "b"
    assert table.choose(b"cat", {"a": 0, "b": 8}) == "b"
    assert table.choose(b"cat", {"a": 0, "b": 9}) == "a"
    assert table.choose(b"cat", {"a": 3, "b": 0}) == "a"
    assert table.choose(b"cat", {"b": 5, "c": 6}) == "b"


def test_idle_replicas_share_new_pictures_and_routers_agree():
    first, second = (
        [AffinityTable().choose(bytes([n]), dict.fromkeys(names, 0)) for n in range(100)]
        for names in ("ab", "ba")
    )
    assert first == second
    assert 30 < first.count("a") < 70
