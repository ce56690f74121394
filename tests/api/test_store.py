from foveal.api.store import ConversationStore
from foveal.protocol.chat import Message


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
