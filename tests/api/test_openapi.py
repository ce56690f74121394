"""/openapi.json is checked against what the server takes, refuses and sends."""

import jsonschema
import pytest

from foveal import RequestError
from foveal.api import loras
from foveal.api.registry import wire_format_of
from foveal.protocol.sampling import FIELD_NAMES
from tests.api.anthropic.test_messages import LOOK
from tests.api.apps import App
from tests.api.test_decisions import CHOICE, PREDICATE, SCORE
from tests.helpers import ask, image, picture

CHAT = {"messages": ask(image(picture()), "Why?"), "max_tokens": 3}
DETAILS = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True, "prediction": "Hi."}
LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
OLLAMA = {"stream": False, "logprobs": True, "top_logprobs": 1, "options": {"num_predict": 3}}
BODIES = {
    "/v1/chat/completions": CHAT | DETAILS | {"return_prompt_text": True},
    "/tokenize": CHAT | {"return_preview": True},
    "/v1/completions": DETAILS | {"prompt": "Hi.", "logprobs": 2},
    "/v1/responses": LOGPROBS | {"input": "Hi.", "max_output_tokens": 3},
    "/v1/responses/input_tokens": {"input": "Hi."},
    "/v1/decisions": {"input": "Hi.", "questions": [PREDICATE, CHOICE, SCORE]},
    "/v1/systemone": {"state": "Hi.", "questions": {"a": {"type": "noul", "instructions": "So?"}}},
    "/v1/messages": {"messages": LOOK, "max_tokens": 3},
    "/v1/messages/count_tokens": {"messages": LOOK},
    "/api/chat": {"messages": [{"role": "user", "content": "Hi."}], **OLLAMA},
    "/api/generate": {"prompt": "Hi.", **OLLAMA},
    "/api/show": {"model": "tiny"},
    "/markdown": {"text": "*Hi.*"},
}
PAIR = {"query": "a", "documents": ["b", {"content": [image(picture())]}]}
POOLING_BODIES = {
    "/v1/embeddings": {"input": PAIR["documents"]},
    "/api/embed": {"input": ["a"]},
    "/api/embeddings": {"prompt": "a"},
    "/v1/embed": {"texts": ["a"]},
    "/v2/embed": {"texts": ["a"]},
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], PAIR),
    "/score": {"queries": "a", "documents": PAIR["documents"]},
    "/v1/score": {"queries": "a", "documents": PAIR["documents"]},
}
BODIES |= POOLING_BODIES


@pytest.fixture(scope="module")
def document():
    return App().get("/openapi.json").json()


def validator(document, holder, is_closed=False):
    """With `is_closed`, an object may have only the fields that its schema lists."""
    schemas = document["components"]["schemas"]
    if is_closed:
        schemas = {
            name: schema | {"additionalProperties": False} for name, schema in schemas.items()
        }
    schema = holder["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": {"schemas": schemas}})


def request_validator(document, path):
    return validator(document, document["paths"][path]["post"]["requestBody"])


def is_accepted(path, body):
    try:
        wire_format_of(path).routes[path].read(body)
    except RequestError:
        return False
    return True


def test_every_post_is_described_by_valid_schemas(document):
    served = {route.path for route in App().asgi.routes if "POST" in route.methods}
    served -= loras.ENDPOINTS.keys()  # which are off, and say only that
    assert {path for path, item in document["paths"].items() if "post" in item} == served
    assert served == BODIES.keys()
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)


@pytest.mark.parametrize("path", BODIES)
def test_real_replies_and_errors_have_just_the_described_fields(request, document, path):
    server = request.getfixturevalue("embedder" if path in POOLING_BODIES else "server")
    request_validator(document, path).validate(BODIES[path])
    responses = document["paths"][path]["post"]["responses"]
    reply = validator(document, responses["200"], is_closed=True)
    reply.validate(server.http.post(path, json=BODIES[path]).json())
    assert not reply.is_valid({})
    error = validator(document, responses["default"], is_closed=True)
    error.validate(server.http.post(path, json={"model": "other"}).json())


@pytest.mark.parametrize("path", ["/v1/models", "/health", "/health/live"])
def test_a_get_has_just_the_described_fields(document, path):
    reply = document["paths"][path]["get"]["responses"]["200"]
    validator(document, reply, is_closed=True).validate(App().get(path).json())


@pytest.mark.parametrize("name", FIELD_NAMES)
def test_each_sampling_field_has_a_type_and_may_be_null(document, name):
    request = request_validator(document, "/v1/chat/completions")
    assert request.is_valid(CHAT | {name: None})
    assert not request.is_valid(CHAT | {name: [[]]})


@pytest.mark.parametrize(
    ("path", "name", "good", "bad"),
    [
        ("/v1/chat/completions", "temperature", 100, 100.5),
        ("/v1/chat/completions", "n", 128.0, 129),
        ("/v1/chat/completions", "max_completion_tokens", 1, 0),
        ("/v1/chat/completions", "stream", None, "true"),
        ("/v1/chat/completions", "logit_bias", {"1": 5}, {"1": "5"}),
        (
            "/v1/chat/completions",
            "prediction",
            {"type": "content", "content": "a"},
            {"type": "file"},
        ),
        ("/v1/chat/completions", "messages", ask(image("u")), ask({"type": "input_audio"})),
        ("/v1/chat/completions", "messages", [{"role": "user", "content": ["a"]}], None),
        ("/v1/chat/completions", "tool_choice", "none", "any"),
        ("/v1/chat/completions", "response_format", {"type": "text"}, {"type": "json_schema"}),
        ("/v1/chat/completions", "mm_processor_kwargs", {"fps": [2]}, {"max_pixels": "many"}),
        ("/v1/completions", "prompt", ["a", [1]], [1, "a"]),
        ("/v1/responses", "input", [{"id": "msg_1"}], [{"type": "web_search_call", "id": "a"}]),
        ("/v1/responses", "n", 1, 2),
        ("/v1/responses", "response_format", None, {"type": "text"}),
        ("/v1/messages", "max_tokens", 1, None),
        ("/v1/messages", "top_p", 1, 2),
        ("/v1/messages", "messages", ask("a"), ask({"type": "thinking", "thinking": "a"})),
    ],
)
def test_the_schema_and_the_server_agree(document, path, name, good, bad):
    request = request_validator(document, path)
    assert request.is_valid(BODIES[path] | {name: good})
    assert is_accepted(path, BODIES[path] | {name: good})
    assert not request.is_valid(BODIES[path] | {name: bad})
    assert not is_accepted(path, BODIES[path] | {name: bad})


def test_a_key_is_asked_for_where_it_is_needed():
    paths = App(api_key="k").get("/openapi.json", headers={"x-api-key": "k"}).json()["paths"]
    assert "security" in paths["/v1/messages"]["post"]
    assert "security" not in paths["/health"]["get"]
