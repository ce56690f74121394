"""What agents send and read: streamed calls, their own kinds of tool, and stored responses."""

import json

import pytest

from foveal import Settings
from foveal.api.anthropic.requests import read_chat
from foveal.protocol.outputs import Piece
from foveal.tool_formats.hermes import HermesFormat
from foveal.tool_formats.parser import ToolParser
from tests.api.anthropic.test_messages import client_for
from tests.api.apps import App, _EchoRequest
from tests.api.openai.test_responses import LOOK, course, events_of, post
from tests.helpers import ask, image, picture
from tests.servers import Server, error_of
from tests.tool_models import ScriptedModel

ARGUMENTS = {"city": "Lisbon, by the sea"}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"const": ARGUMENTS["city"]}},
    "required": ["city"],
}
FUNCTION = {"name": "go", "parameters": SCHEMA}
HELLO = [{"role": "user", "content": "Hello."}]
FORCED = {
    "/v1/chat/completions": {
        "messages": HELLO,
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "go"}},
    },
    "/v1/responses": {
        "input": "Hello.",
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "go"},
    },
    "/v1/messages": {
        "messages": HELLO,
        "tools": [{"name": "go", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "go"},
    },
}


@pytest.fixture
def saying(monkeypatch):
    """Returns an app whose model writes a text, three characters at a time."""

    def make(text, reason="stop"):
        async def start(self, chat, sampling):
            self.parser = ToolParser(HermesFormat(), chat.tool_choice)
            self.texts = [text[i : i + 3] for i in range(0, len(text), 3)]

        async def next_pieces(self):
            if not self.texts:
                return []
            next_text = self.texts.pop(0)
            end = None if self.texts else {"stop": "whole", "length": "cut"}[reason]
            parsed = self.parser.feed(next_text, end)
            finish = end and {"stop": "tool_calls"}.get(reason, reason)
            return [Piece(0, parsed.text, finish, (), parsed.calls, call_deltas=parsed.call_deltas)]

        monkeypatch.setattr(_EchoRequest, "start", start, raising=False)
        monkeypatch.setattr(_EchoRequest, "next_pieces", next_pieces, raising=False)
        return App()

    return make


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def stream(app, path, **fields):
    body = FORCED[path] | {"max_tokens": 99, "stream": True} | fields
    return app.request("POST", path, json=body)


def data_of(reply):
    lines = (line.removeprefix("data: ") for line in reply.text.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def arguments_of(path, reply):
    events = data_of(reply)
    if path == "/v1/responses":
        return [e["delta"] for e in events if e.get("type", "").endswith("arguments.delta")]
    if path == "/v1/messages":
        return [e["delta"]["partial_json"] for e in events if "partial_json" in e.get("delta", {})]
    deltas = [e["choices"][0]["delta"] for e in events if e.get("choices")]
    return [d["tool_calls"][0]["function"]["arguments"] for d in deltas if "tool_calls" in d]


@pytest.mark.parametrize("path", FORCED)
def test_arguments_come_in_pieces_and_a_bad_call_never_ends_as_a_good_one(saying, path):
    whole = call("go", ARGUMENTS)
    pieces = arguments_of(path, stream(saying(whole), path))
    assert len(pieces) > 5
    assert "".join(pieces) == json.dumps(ARGUMENTS)

    cut = stream(saying(whole[:-4], "length"), path)
    malformed = stream(saying(whole.replace("}}", "} oops")), path)
    for reply in (cut, malformed):
        assert "".join(arguments_of(path, reply)) == json.dumps(ARGUMENTS)[:-1]
        for finished in ('"tool_calls"}', "arguments.done", "item.done", "block_stop", "<tool"):
            assert finished not in reply.text
    assert any(reason in cut.text for reason in ('"length"', "max_output_tokens", "max_tokens"))
    assert "call to 'go' is malformed" in malformed.text


def test_the_clients_helpers_join_a_real_models_call(server):
    chat = FORCED["/v1/chat/completions"]
    whole = server.client.chat.completions.create(model="tiny", **chat).choices[0].message
    arguments = whole.tool_calls[0].function.arguments
    assert json.loads(arguments) == ARGUMENTS
    with server.client.chat.completions.stream(model="tiny", **chat) as events:
        (streamed,) = events.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("go", arguments)
    request = FORCED["/v1/messages"] | {"model": "tiny", "max_tokens": 200}
    with client_for(server) as client, client.messages.stream(**request) as events:
        assert events.get_final_message().content[0].input == ARGUMENTS


def test_custom_and_namespaced_calls_come_back_in_their_own_shapes(saying, caplog):
    patch = '*** a.py\n+ "é🌊" \\'
    tools = [
        {"type": "custom", "name": "patch"},
        {
            "type": "namespace",
            "name": "maps",
            "description": "",
            "tools": [{"type": "function", **FUNCTION}],
        },
        {"type": "web_search_2025_08_26"},
    ]
    app = saying(call("patch", {"input": patch}) + call("maps.go", ARGUMENTS))
    for _ in range(2):
        events = events_of(stream(app, "/v1/responses", tools=tools, tool_choice="auto"))
    custom, function = events[-1].response.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    assert (function.name, function.namespace) == ("go", "maps")
    deltas = [event.delta for event in events if event.type.endswith("call_input.delta")]
    assert (len(deltas) > 3, "".join(deltas)) == (True, patch)
    assert "custom_tool_call_input.done" in course(events)
    assert caplog.text.count("cannot run the tool web_search_2025_08_26") == 1
    forced = stream(app, "/v1/responses", tools=tools, tool_choice={"type": "web_search"})
    assert error_of(forced, 400)["param"] == "tool_choice"
    assert stream(app, "/v1/responses", tools=tools).is_success  # It forces "go", of maps.


def test_the_oldest_turns_are_dropped_only_if_asked(server):
    turns = [{"role": role, "content": "word " * 80} for role in ("user", "assistant") * 20]
    fields = {"input": [*turns, *LOOK], "instructions": "Be brief.", "text": {"verbosity": "low"}}
    assert error_of(post(server, **fields), 400)["code"] == "context_length_exceeded"
    num_kept = post(server, truncation="auto", **fields).json()["usage"]["input_tokens"]

    def count(num_turns):
        kept = fields | {"input": fields["input"][-num_turns:], "model": "tiny"}
        return server.client.responses.input_tokens.count(**kept).input_tokens

    limit = server.client.models.list().data[0].max_model_len - 12
    assert num_kept == max(n for n in map(count, range(1, 41, 2)) if n <= limit)
    fields["truncation"] = "auto"
    assert count(41) > limit


def test_truncation_drops_images_past_the_limit_and_hides_no_bad_one(server):
    turns = [*LOOK, {"role": "assistant", "content": "So."}]
    fields = {"truncation": "auto", "max_image_tokens": 4}
    many = post(server, input=[*turns * (Settings.limit_mm_per_prompt + 1), *LOOK], **fields)
    assert many.json()["usage"]["input_tokens_details"]["image_tokens"] > 4
    bad = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,x"}]}
    error_of(post(server, input=[bad, *turns, *LOOK], **fields), 400)


def test_a_stored_response_is_only_its_own_keys():
    app = App(api_key=["one", "two"])

    def send(key, method, path, **options):
        return app.request(method, path, headers={"x-api-key": key}, **options)

    made = send("one", "POST", "/v1/responses", json={"input": "a"}).json()
    path = f"/v1/responses/{made['id']}"
    again = {"input": "b", "previous_response_id": made["id"]}
    item = {"input": [{"id": made["output"][0]["id"]}]}

    def statuses(key):
        posts = [send(key, "POST", "/v1/responses", json=body) for body in (again, item)]
        return [reply.status_code for reply in (*posts, send(key, "DELETE", path))]

    assert send("one", "GET", path).json() == made
    assert send("two", "GET", path).status_code == 404
    assert statuses("two") == [400, 400, 404]
    assert statuses("one") == [200, 200, 200]
    assert statuses("one") == [400, 400, 404]
    large = {"input": "a", "metadata": {"a": "b" * 60_000}}
    assert (
        not App(response_store_bytes=100_000)
        .request("POST", "/v1/responses", json=large)
        .json()["store"]
    )


@pytest.mark.slow
def test_keys_share_no_cached_work(tiny_model):
    with Server(tiny_model, "--api-key", "one", "two", api_key="one") as server:
        body = server.body(ask(image(picture()), "Why?"))

        def count_cached(key):
            headers = {"Authorization": f"Bearer {key}"}
            reply = server.http.post("/v1/chat/completions", json=body, headers=headers)
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [count_cached(key) > 0 for key in ("one", "two", "one")] == [False, False, True]
        assert server.metric("image_decode_seconds_count") == 2


def test_a_flag_lets_keys_share_cached_work(monkeypatch):
    tenants = []
    generate = _EchoRequest.generate

    def note_tenant(self, *args):
        tenants.append(self.scope.tenant)
        return generate(self, *args)

    monkeypatch.setattr(_EchoRequest, "generate", note_tenant)
    for is_shared in (False, True):
        app = App(api_key=["one", "two"], share_cache_between_keys=is_shared)
        for key in ("one", "two"):
            app.chat(headers={"x-api-key": key})
    assert (len(set(tenants[:2])), len(set(tenants[2:]))) == (2, 1)


def test_a_billing_line_and_notes_inside_a_tool_loop_keep_the_prompts_beginning(tmp_path):
    def text(words):
        return {"type": "text", "text": words}

    found = [
        {"type": "tool_reference", "tool_name": "go"},
        {"type": "search_result", "source": "a.test", "title": "A", "content": [text("Found.")]},
    ]
    messages = [
        *HELLO,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "go", "input": {}}],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": found},
                text("<system-reminder>Mind.</system-reminder>"),
            ],
        },
        {"role": "user", "content": "<system-reminder>Again.</system-reminder>"},
        {"role": "system", "content": "Hurry."},
    ]
    model = ScriptedModel.of("xml", tmp_path)
    refuses = (
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('') }}{% endfor %}"
    )
    processor = type(model.processor)(
        model.processor.family, refuses + model.original.chat_template
    )
    model.close()

    def prompt(number):
        system = [text(f"x-anthropic-billing-header: cch={number};"), text("Be brief.")]
        body = {"system": system, "messages": messages}
        return processor.tokenizer.unescape(processor.render(read_chat(body)))

    assert prompt(1) == prompt(2)
    assert prompt(1).count("<|im_start|>user") == 1
    for words in ("Be brief.", "The tool go can", "Source: a.test", "Found.", "Mind.", "Hurry."):
        assert words in prompt(1)
    messages.append({"role": "user", "content": "<system-reminder>A.</system-reminder> Stop."})
    assert prompt(1).count("<|im_start|>user") == 2
