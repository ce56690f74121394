"""A server with tight limits and a key, configured by its environment alone."""

import socket

import httpx
import openai
import pytest

from tests.helpers import ask, encoded, image, picture, wait_until
from tests.servers import Server, error_of, paused, site

HELLO = ask("Hello.")
ORIGIN = "https://app.test"
# It shows a message's first image only.
TEMPLATE = (
    "{% for m in messages %}{% if 'image' in m.content | map(attribute='type') %}<image>{% endif %}"
    "{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module")
def strict(tiny_model):
    settings = {
        "MODEL": tiny_model,
        "CHAT_TEMPLATE": TEMPLATE,
        "API_KEY": "sesame",
        "ALLOWED_ORIGINS": ORIGIN,
        "ALLOW_PRIVATE_MEDIA": "true",
        "MAX_BODY_BYTES": "100kB",
        "MAX_IMAGE_BYTES": "50kB",
        "MAX_IMAGE_PIXELS": 10_000,
        "MAX_IMAGE_TOKENS": 20,
        "LIMIT_MM_PER_PROMPT": '{"image": 4}',
        "MAX_TEXT_CHARS": 200,
        "MAX_JSON_DEPTH": 8,
        "MAX_QUEUED_REQUESTS": 6,
        "MAX_QUEUED_BYTES": "150kB",
        "KV_CACHE_TOKENS": 128,
        "CLIENT_TIMEOUT": 2,
    }
    env = {f"FOVEAL_{name}": str(value) for name, value in settings.items()}
    with Server(env=env, api_key="sesame") as running:
        yield running


@pytest.mark.parametrize(
    ("messages", "more", "status", "flag"),
    [
        (HELLO, {"padding": "x" * 100_000}, 413, "--max-body-bytes"),
        (ask(image(bytes(50_001))), {}, 400, "--max-image-bytes"),
        (ask(image(picture(size=(101, 100)))), {}, 400, "--max-image-pixels"),
        (ask(*[image(b"")] * 5), {}, 400, "--limit-mm-per-prompt"),
        (ask("x" * 150, "x" * 51), {}, 400, "--max-text-chars"),
        (HELLO, {"nest": [[[[[[[[]]]]]]]]}, 400, "--max-json-depth"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_named(strict, messages, more, status, flag):
    assert flag in strict.refusal(messages, status, **more)["message"]


def test_bodies_that_hide_their_size_or_depth(strict):
    chunked = (bytes(10_000) for _ in range(11))
    error_of(strict.http.post("/v1/chat/completions", content=chunked), 413)
    deep = strict.http.post("/v1/chat/completions", content=b"[" * 90_000)
    assert "--max-json-depth" in error_of(deep, 400)["message"]
    assert strict.post(HELLO, nest=[[[[[[[]]]]]]]).status_code == 200


@pytest.mark.parametrize(("asked", "cost"), [(None, 20), (1000, 20), (10, 4)])
def test_the_lower_cap_on_image_tokens_holds(strict, asked, cost):
    usage = strict.chat(ask(image(picture(size=(99, 99)))), max_image_tokens=asked).usage
    assert usage.prompt_tokens_details.image_tokens == cost


def test_a_placeholder_mismatch_hurts_no_one_else(strict):
    good = ask(image(picture()), "What?")
    expected = strict.say(good, max_tokens=60)
    running = strict.chat(good, stream=True, max_tokens=60)
    with pytest.raises(openai.BadRequestError, match=r"1 image placeholder.* 2 image") as caught:
        strict.chat(ask(image(picture(1)), image(picture(2))), stream=True)
    assert caught.value.code == "image_placeholder_mismatch"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in running) == expected


def test_a_full_kv_cache_fails_no_one(strict):
    chats = [ask(f"Story {i}.") for i in range(5)]
    with paused(strict.engine):
        streams = [strict.chat(chat, stream=True, max_tokens=100) for chat in chats]
    texts = ["".join(chunk.choices[0].delta.content or "" for chunk in s) for s in streams]
    assert strict.metric("num_preemptions_total")
    assert texts == [strict.say(chat, max_tokens=100) for chat in chats]


@pytest.mark.parametrize(("count", "padding", "flag"), [(6, 0, "requests"), (2, 60_000, "bytes")])
def test_a_full_queue_answers_429_and_then_recovers(strict, count, padding, flag):
    wait_until(strict.is_idle)
    with paused(strict.engine):
        streams = [strict.chat(HELLO, stream=True, padding="x" * padding) for _ in range(count)]
        with pytest.raises(openai.RateLimitError, match=f"--max-queued-{flag}") as caught:
            strict.chat(HELLO, padding="x" * padding)
        assert caught.value.response.headers["Retry-After"] == "1"
        assert strict.http.get("/health/live").status_code == 200
    assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * count
    assert strict.post(HELLO, padding="x" * padding).status_code == 200


def test_downloads_count_towards_the_queues_bytes(strict):
    padded = encoded(picture()).ljust(45_000, b"\0")
    with site(lambda _: (200, {}, padded)) as url:
        error = strict.refusal(ask(image(url)) * 4, 413)
    assert "--max-queued-bytes" in error["message"]


def test_a_body_that_stops_arriving_gives_up_its_place(strict):
    head = "POST /tokenize HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(strict.url).port), 30) as connection:
        connection.sendall(f"{head}Content-Length: 99\r\n\r\n{{".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_the_key_guards_everything_but_health(strict):
    with (
        strict.client_for(strict.url, "wrong") as stranger,
        pytest.raises(openai.AuthenticationError),
    ):
        strict.chat(HELLO, client=stranger)
    with httpx.Client(base_url=strict.url, trust_env=False) as anonymous:
        paths = ["/health", "/health/live", "/v1/models", "/metrics", "/tokenize"]
        assert [anonymous.get(path).status_code for path in paths] == [200, 200, 401, 401, 401]
        error_of(anonymous.get("/v1/models", headers={"Authorization": b"Bearer \xff"}), 401)
    assert "sesame" not in strict.log


def test_cors_is_for_the_listed_origins_only(strict, server):
    def allows(target, origin):
        asks = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        reply = target.http.options("/v1/chat/completions", headers=asks)
        return reply.headers.get("Access-Control-Allow-Origin") == origin

    assert allows(strict, ORIGIN)
    assert not allows(strict, "https://other.test")
    assert not allows(server, ORIGIN)


def test_a_schemas_numbers_count_as_text(server):
    tool = {"function": {"name": "f", "parameters": {"enum": [10**20] * 100_000}}}
    assert "--max-text-chars" in server.refusal(ask("Hi."), tools=[tool])["message"]


def test_counting_stops_once_the_images_are_hopelessly_many(tiny_model):
    photos = [image(picture(seed, (96, 96))) for seed in range(100)]
    with Server(tiny_model, "--max-model-len", 100) as server:
        error = server.refusal(ask(*photos))
    assert error["code"] == "context_length_exceeded"
    assert "440 tokens; this model's maximum context length is 100" in error["message"]


@pytest.mark.parametrize(
    ("part", "fields"),
    [
        (image(b"") | {"type": "text", "text": "Hi."}, {}),
        (image(b"") | {"text": "Hi."}, {}),
        ("Hi.", {"images": ["abc"]}),
        ("Hi.", {"system": "Be brief."}),
    ],
)
def test_content_in_the_wrong_place_is_not_dropped(server, part, fields):
    assert server.refusal(ask(part), **fields)["param"] in (*fields, "messages[0].content[0]")
