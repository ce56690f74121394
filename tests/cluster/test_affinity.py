import pytest

from foveal.cluster.affinity import AffinityTable, first_picture
from tests.helpers import ask, say

URL = "https://example.com/a.png"
PART = {"type": "image_url", "image_url": {"url": URL}}


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [say("system", "Hi."), *ask("Look.", PART), *ask({"image_url": "other"})]},
        {"input": [{"content": [{"type": "input_image", "image_url": URL}]}]},
        {"input": [{"output": [{"type": "input_file", "file_data": URL}]}]},
        {"messages": ask({"type": "file", "file": {"file_data": URL}})},
    ],
)
def test_the_first_picture_is_found_in_every_form(body):
    assert first_picture(body) == first_picture({"messages": ask(PART)}) is not None


@pytest.mark.parametrize(
    "messages", [None, "Hi.", [1], ask("Hi."), [{"content": [3, {"image_url": {"url": [1]}}]}]]
)
def test_a_body_without_one_or_a_malformed_one_has_none(messages):
    assert first_picture({"messages": messages}) is None


def test_a_picture_goes_to_the_idlest_and_stays_until_that_is_swamped_or_gone():
    homes = AffinityTable()
    assert homes.choose(b"cat", {"a": 1, "b": 0}) == "b"
    assert homes.choose(b"cat", {"a": 0, "b": 8}) == "b"
    assert homes.choose(b"cat", {"a": 0, "b": 9}) == "a"
    assert homes.choose(b"cat", {"a": 3, "b": 0}) == "a"
    assert homes.choose(b"cat", {"b": 5, "c": 6}) == "b"


def test_idle_replicas_share_new_pictures_and_routers_agree():
    first, second = (
        [AffinityTable().choose(bytes([n]), dict.fromkeys(names, 0)) for n in range(100)]
        for names in ("ab", "ba")
    )
    assert first == second
    assert 30 < first.count("a") < 70
