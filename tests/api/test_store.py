import copy

from foveal.api.store import ConversationStore, SharedStore
from foveal.protocol.chat import Message
from tests.api.apps import App


def turn(size):
    return (Message("user", ("a" * size,)),)


def test_the_oldest_go_when_it_is_full_and_a_shared_message_counts_once():
    store, shared = ConversationStore(100_000, 60), turn(60_000)
    for key in "abc":
        store.put(key, shared + turn(10))
    assert all(map(store.get, "abc"))
    store.put("d", turn(45_000))
    assert [key for key in "abcd" if store.get(key)] == ["d"]
    assert not store.has_room_for(shared)


def test_a_conversation_expires():
    now = [0]
    store = ConversationStore(100_000, 60, lambda: now[0])
    store.put("a", turn(1))
    now[0] = 59
    assert store.get("a")
    now[0] = 60
    assert store.get("a") is None


def fronts(count):
    """Apps whose stores ask each other for copies, and those stores. None is a silent front."""
    stores = []

    async def ask_fronts(method, keys):
        return [store and (copy.deepcopy(getattr(store, method)(keys)) or {}) for store in stores]

    stores += [SharedStore(100_000, 60, ask_fronts) for _ in range(count)]
    return [App(store) for store in stores], stores


def respond(app, **body):
    return app.request("POST", "/v1/responses", json=body)


def test_a_conversation_goes_on_at_any_front():
    (one, two, three), _ = fronts(3)
    first = respond(one, input="a").json()
    second = respond(two, input="b", previous_response_id=first["id"]).json()
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    third = respond(three, input=[reference], previous_response_id=second["id"]).json()
    assert third["output"][0]["content"][0]["text"] == "a+a+b+a+a+b+a"
    path = f"/v1/responses/{first['id']}"
    assert two.get(path).json() == first
    assert three.request("DELETE", path).json()["deleted"]
    assert one.get(path).status_code == 404


def test_a_response_is_called_missing_only_if_every_front_has_answered():
    (one, two), stores = fronts(2)
    first = respond(one, input="a").json()
    assert respond(two, input="b", previous_response_id="resp_other").status_code == 400
    stores.append(None)
    assert respond(two, input="b", previous_response_id="resp_other").status_code == 503
    assert respond(two, input="b", previous_response_id=first["id"]).status_code == 200
