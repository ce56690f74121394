import jsonschema
import pytest

from foveal.protocol.sampling import FIELD_NAMES
from tests.api.anthropic.test_messages import LOOK
from tests.helpers import ask, image, picture

CHAT = {"messages": ask(image(picture()), "Why?"), "max_tokens": 3}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/tokenize": CHAT,
    "/v1/completions": {"prompt": "Hi."},
    "/v1/responses": {"input": "Hi.", "max_output_tokens": 3},
    "/v1/messages": {"messages": LOOK, "max_tokens": 3},
    "/v1/messages/count_tokens": {"messages": LOOK},
}


def validator(document, holder):
    schema = holder["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]})


@pytest.mark.parametrize("path", BODIES)
def test_real_requests_and_replies_fit_their_descriptions(server, path):
    document = server.http.get("/openapi.json").json()
    operation = document["paths"][path]["post"]
    request = validator(document, operation["requestBody"])
    reply = validator(document, operation["responses"]["200"])
    request.validate(BODIES[path])
    reply.validate(server.http.post(path, json=BODIES[path]).json())
    assert not request.is_valid(dict.fromkeys(BODIES[path], 0.5))
    assert not reply.is_valid({})


def test_every_route_and_sampling_field_is_described(server):
    response = server.http.get("/openapi.json")
    assert {path for path, item in response.json()["paths"].items() if "post" in item} == {*BODIES}
    assert [name for name in FIELD_NAMES if f'"{name}"' not in response.text] == []
