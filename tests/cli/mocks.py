"""Scripted servers that load, refuse and change their model."""

import json
from contextlib import contextmanager

from tests.servers import site

LOADING = 503, {"error": {"message": "Loading model", "type": "unavailable_error", "code": 503}}


def as_reply(status, body):
    return status, {}, json.dumps(body).encode()


def answer(body, text, model="some/model"):
    """Returns a chat's reply, as a stream if it was asked for as one."""
    message = {"content": text}
    reply = {"model": model, "usage": {"prompt_tokens": 1, "completion_tokens": 2}}
    if not body.get("stream"):
        return as_reply(200, reply | {"choices": [{"message": message, "finish_reason": "stop"}]})
    chunk = reply | {"choices": [{"delta": message, "finish_reason": "stop"}]}
    return 200, {"Content-Type": "text/event-stream"}, f"data: {json.dumps(chunk)}\n\n".encode()


@contextmanager
def batch_server(model="some/model", refuse=lambda number: None, root=None):
    """Answers its nth chat with "Answer n.", unless `refuse(n)` gives a status and a body.

    `model` is a name, or a function that gives the name of the moment.
    """
    bodies = []

    def respond(handler):
        name = model() if callable(model) else model
        if handler.command == "GET":
            return as_reply(200, {"data": [{"id": name, "root": root}]})
        body = json.loads(handler.body)
        bodies.append(body)
        refusal = refuse(len(bodies))
        return as_reply(*refusal) if refusal else answer(body, f"Answer {len(bodies)}.", name)

    with site(respond) as url:
        yield url, bodies
