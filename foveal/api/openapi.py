"""Describes the routes and their bodies in OpenAPI. The readers check requests, not this."""

from importlib.metadata import version
from typing import Any

from foveal.api.wire_format import Json

STRING, NUMBER, INTEGER, BOOLEAN, OBJECT = (
    {"type": kind} for kind in ("string", "number", "integer", "boolean", "object")
)


def _object(*required: str, **fields: Json) -> Json:
    """Any field but the required ones may be null."""
    own = {
        name: f if name in required else _either(f, {"type": "null"}) for name, f in fields.items()
    }
    return OBJECT | {"properties": own, "required": list(required)}


def _list(item: Json) -> Json:
    return {"type": "array", "items": item}


def _either(*schemas: Json) -> Json:
    return {"anyOf": list(schemas)}


def _one_of(*values: str) -> Json:
    return STRING | {"enum": list(values)}


def _tagged(tag: str, *required: str, **fields: Json) -> Json:
    return _object("type", *required, type=_one_of(*tag.split()), **fields)


def _same(schema: Json, names: str) -> dict[str, Json]:
    return dict.fromkeys(names.split(), schema)


def _content(*parts: Json) -> Json:
    return _either(STRING, _list(_either(*parts)))


_IDS, _DETAIL = _list(INTEGER), _one_of("auto", "low", "high", "original")
_TEXT = _tagged("text", "text", text=STRING)
_EFFORT = _one_of("none", "minimal", "low", "medium", "high", "xhigh", "max")
_FORMS = {
    "json": _either(OBJECT, STRING),
    "choice": _list(STRING),
    **_same(STRING, "regex grammar"),
}
_SAMPLING = {
    **_same(STRING, "model cache_salt request_id"),
    **_same(INTEGER, "max_tokens max_completion_tokens min_tokens top_k seed n top_logprobs"),
    **_same(INTEGER, "no_repeat_ngram_size no_repeat_window thinking_token_budget"),
    **_same(
        NUMBER, "temperature top_p min_p repetition_penalty presence_penalty frequency_penalty"
    ),
    **_same(BOOLEAN, "stream ignore_eos logprobs skip_special_tokens include_reasoning store"),
    **_same(BOOLEAN, "include_stop_str_in_output return_token_ids return_prompt_text"),
    **_same(_IDS, "stop_token_ids no_repeat_exempt_ids"),
    **{f"guided_{name}": schema for name, schema in _FORMS.items()},
    "structured_outputs": _object(json_object=BOOLEAN, **_FORMS),
    "stop": _either(STRING, _list(STRING)),
    "bad_words": _list(STRING),
    "logit_bias": OBJECT | {"additionalProperties": NUMBER},
    "prediction": _either(STRING, _tagged("content", "content", content=_content(_TEXT))),
    "repetition_detection": _object(
        **_same(INTEGER, "min_pattern_size max_pattern_size min_count")
    ),
    "stream_options": _object(**_same(BOOLEAN, "include_usage continuous_usage_stats")),
    "vllm_xargs": _object(ngram_size=INTEGER, window_size=INTEGER, whitelist_token_ids=_IDS),
}
_PROMPTING = {
    "chat_template_kwargs": OBJECT,
    "max_image_tokens": INTEGER,
    "mm_processor_kwargs": _object(
        size=OBJECT,
        fps=NUMBER,
        do_sample_frames=BOOLEAN,
        **_same(INTEGER, "min_pixels max_pixels max_soft_tokens num_frames"),
    ),
}
_FUNCTION = {"name": STRING, "description": STRING, "parameters": OBJECT, "strict": BOOLEAN}
_TOOL_USE = {
    "tool_choice": _either(_one_of("auto", "none", "required"), OBJECT),
    "parallel_tool_calls": BOOLEAN,
}
_CALL = _object(
    "function", id=STRING, function=_object("name", name=STRING, arguments=_either(STRING, OBJECT))
)
_MESSAGE = _object(
    "role",
    role=_one_of("system", "developer", "user", "assistant", "tool"),
    content=_content(
        _TEXT,
        _tagged("refusal", "refusal", refusal=STRING),
        _tagged(
            "image_url",
            "image_url",
            image_url=_either(STRING, _object("url", url=STRING, detail=_DETAIL)),
        ),
        _tagged(
            "video_url",
            "video_url",
            video_url=_either(STRING, _object("url", url=STRING, detail=_DETAIL)),
        ),
        _tagged("file", "file", file=_object(file_data=STRING, detail=_DETAIL)),
    ),
    tool_calls=_list(_CALL),
    **_same(STRING, "name tool_call_id reasoning reasoning_content"),
)
_CHAT = _object(
    "messages",
    messages=_list(_MESSAGE),
    tools=_list(_object("function", function=_object("name", **_FUNCTION))),
    response_format=_tagged(
        "text json_object json_schema", json_schema=_object("schema", schema=OBJECT)
    ),
    reasoning_effort=_EFFORT,
    **_same(BOOLEAN, "add_generation_prompt continue_final_message"),
    **_SAMPLING | _PROMPTING | _TOOL_USE,
)
_PROMPT = _either(STRING, _IDS)
_COMPLETION = _object(
    "prompt",
    prompt=_either(_PROMPT, _list(_PROMPT)),
    add_special_tokens=BOOLEAN,
    **_SAMPLING | {"logprobs": _either(INTEGER, BOOLEAN)},
)
_INPUT = _content(
    _tagged("input_text output_text reasoning_text", "text", text=STRING),
    _tagged("input_image", "image_url", image_url=STRING, detail=_DETAIL),
    _tagged("input_file", file_data=STRING, file_url=STRING),
)
_ITEM = _either(
    _object(
        "role", "content", role=_one_of("system", "developer", "user", "assistant"), content=_INPUT
    ),
    _tagged("function_call", "call_id", "name", **_same(STRING, "call_id name arguments")),
    _tagged("function_call_output", "call_id", "output", call_id=STRING, output=_INPUT),
    _tagged("reasoning", content=_INPUT),
    _tagged("item_reference", "id", id=STRING),
)
_RESPONSES = _object(
    input=_either(STRING, _list(_ITEM)),
    max_output_tokens=INTEGER,
    metadata=OBJECT,
    include=_list(STRING),
    reasoning=_object(effort=_EFFORT),
    text=_object(format=_tagged("text json_object json_schema", schema=OBJECT)),
    tools=_list(_tagged("function", "name", **_FUNCTION)),
    **_same(STRING, "instructions previous_response_id"),
    **_SAMPLING | _PROMPTING | _TOOL_USE,
)
_MEDIA = _tagged(
    "image document",
    "source",
    source=_tagged("base64 url text content", **_same(STRING, "data url")),
)
_BLOCKS = _content(
    *(_TEXT, _MEDIA, _tagged("thinking", "thinking", thinking=STRING)),
    _tagged("tool_use", "id", "name", id=STRING, name=STRING, input=OBJECT),
    _tagged("tool_result", "tool_use_id", tool_use_id=STRING, content=_content(_TEXT, _MEDIA)),
)
_ANTHROPIC_PROMPT = _PROMPTING | {
    "model": STRING,
    "system": _content(_TEXT),
    "messages": _list(
        _object("role", "content", role=_one_of("user", "assistant", "system"), content=_BLOCKS)
    ),
    "tools": _list(
        _object("name", "input_schema", name=STRING, description=STRING, input_schema=OBJECT)
    ),
    "tool_choice": _tagged("auto any tool none", name=STRING, disable_parallel_tool_use=BOOLEAN),
    "thinking": _tagged("enabled adaptive disabled", budget_tokens=INTEGER),
    "output_config": _object(
        effort=_EFFORT, format=_tagged("json_schema", "schema", schema=OBJECT)
    ),
}
_MESSAGES = _object(
    *("messages", "max_tokens"),
    stop_sequences=_list(STRING),
    **{name: _SAMPLING[name] for name in ("max_tokens", "temperature", "top_p", "top_k", "stream")},
    **_ANTHROPIC_PROMPT,
)


def _counts(names: str) -> Json:
    return _object(*names.split(), **_same(INTEGER, names))


def _completion(**content: Json) -> Json:
    ending = _one_of("stop", "length", "tool_calls", "repetition")
    fields = {"index": INTEGER, "finish_reason": ending, "logprobs": OBJECT, "token_ids": _IDS}
    choice = _object("index", "finish_reason", *content, stop_reason=STRING, **fields | content)
    usage = _counts("prompt_tokens completion_tokens total_tokens")
    return _object(
        "id", "choices", "usage", id=STRING, model=STRING, choices=_list(choice), usage=usage
    )


_USAGE = _counts("input_tokens output_tokens")
_MODEL = _object("id", "max_model_len", id=STRING, max_model_len=INTEGER)
_ERROR = _object(
    "error", error=_object("message", "type", **_same(STRING, "message type param code"))
)
# Each path's summary, request and reply.
_ROUTES: dict[str, tuple[str, Json | None, Json]] = {
    "/v1/chat/completions": ("OpenAI's chat API", _CHAT, _completion(message=_MESSAGE)),
    "/v1/completions": ("Raw prompts", _COMPLETION, _completion(text=STRING)),
    "/v1/responses": (
        "OpenAI's Responses API",
        _RESPONSES,
        _object(
            "id", "status", "output", id=STRING, status=STRING, output=_list(_ITEM), usage=_USAGE
        ),
    ),
    "/v1/messages": (
        "Anthropic's Messages API",
        _MESSAGES,
        _object(
            "id", "content", "usage", id=STRING, content=_BLOCKS, stop_reason=STRING, usage=_USAGE
        ),
    ),
    "/v1/messages/count_tokens": (
        "Count a message's tokens",
        _object("messages", **_ANTHROPIC_PROMPT),
        _counts("input_tokens"),
    ),
    "/tokenize": (
        "Show a request's prompt",
        _either(_CHAT, _COMPLETION),
        _object(
            "count",
            "tokens",
            count=INTEGER,
            tokens=_IDS,
            prompt=STRING,
            images=_list(_counts("tokens start")),
        ),
    ),
    "/v1/models": ("The served names", None, _object("data", data=_list(_MODEL))),
    "/health": ("Whether requests are taken", None, _object("status", status=STRING)),
    "/health/live": ("Whether the process is up", None, _object("status", status=STRING)),
}


def describe(has_key: bool, root_path: str = "") -> Json:
    def body(schema: Json) -> Json:
        return {"application/json": {"schema": schema}}

    paths: dict[str, Any] = {}
    for path, (summary, request, reply) in _ROUTES.items():
        can_stream = request and "stream" in request.get("properties", ())
        events = {"text/event-stream": {"schema": STRING}} if can_stream else {}
        responses = {
            "200": {"description": "The reply", "content": body(reply) | events},
            "default": {"description": "An error", "content": body(_ERROR)},
        }
        operation: Json = {"summary": summary, "responses": responses}
        if request:
            operation["requestBody"] = {"required": True, "content": body(request)}
        if has_key and not path.startswith("/health"):
            operation["security"] = [{"bearer": []}, {"header": []}]
        paths[path] = {"post" if request else "get": operation}
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    about = {"title": "foveal", "version": version("foveal")}
    return {
        "openapi": "3.1.0",
        "info": about,
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"securitySchemes": schemes},
    }
