"""Each field in the official clients' request types is honoured, refused, or changes no answer.

A field that a new release of a client adds fails here until it is given one of those fates.
"""

import pytest
from anthropic.types import beta
from anthropic.types import message_create_params as messages
from openai.types import DecisionCreateParams, responses, shared_params
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chats

from foveal.api.registry import wire_format_of
from foveal.errors import RequestError
from tests.api.test_decisions import PREDICATE
from tests.helpers import ask

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}
FUNCTION = {"name": "f", "parameters": SCHEMA}
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://pictures.test/a.png"}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "Done."}
TOOL = {"name": "f", "input_schema": SCHEMA}

CHAT = {"messages": ask("Hi."), "tools": [{"type": "function", "function": FUNCTION}]}
RESPONSE = {"input": "Hi.", "tools": [{"type": "function", **FUNCTION}]}
MESSAGE = {"messages": ask("Hi."), "max_tokens": 9, "tools": [TOOL]}

SAMPLING = {"stream": True, "temperature": 0.5, "top_p": 0.5}
OPENAI_SAMPLING = SAMPLING | {
    "frequency_penalty": 1,
    "logit_bias": {"1": 5},
    "max_tokens": 3,
    "n": 2,
    "presence_penalty": 1,
    "seed": 1,
    "stop": ["a"],
    "stream_options": {"include_usage": True},
}
MODERATION = {"model": "omni-moderation-latest"}
# `model` is checked before a route reads the body. The others label, bill or route a request.
OPENAI_IDLE = "model user safety_identifier service_tier prompt_cache_key prompt_cache_retention"


def case(name, types, path, make_body, honoured=None, refused=None, idle=""):
    """`make_body` puts fields of these types into a request. The values are ones that matter."""
    fates = honoured or {}, refused or {}, set(idle.split())
    return pytest.param(types, path, make_body, *fates, id=name)


CASES = [
    case(
        "chat",
        [chats.CompletionCreateParamsStreaming],
        "/v1/chat/completions",
        lambda fields: CHAT | {"logprobs": True} | fields,
        honoured=OPENAI_SAMPLING
        | {
            "logprobs": False,
            "max_completion_tokens": 3,
            "messages": ask("Bye."),
            "parallel_tool_calls": False,
            "prediction": {"type": "content", "content": "Hello."},
            "reasoning_effort": "low",
            "response_format": {"type": "json_object"},
            "tool_choice": "required",
            "tools": [],
            "top_logprobs": 2,
        },
        refused={
            "audio": {"format": "wav", "voice": "ash"},
            "function_call": {"name": "f"},
            "functions": [FUNCTION],
            "modalities": ["audio"],
            "moderation": MODERATION,
            "verbosity": "low",
            "web_search_options": {},
        },
        idle=f"{OPENAI_IDLE} metadata store prompt_cache_options",
    ),
    case(
        "completion",
        [completions.CompletionCreateParamsStreaming],
        "/v1/completions",
        lambda fields: {"prompt": "Hi."} | fields,
        honoured=OPENAI_SAMPLING | {"logprobs": 2, "prompt": "Bye."},
        refused={"best_of": 2, "echo": True, "suffix": "."},
        idle="model user",
    ),
    case(
        "response",
        [responses.response_create_params.ResponseCreateParamsStreaming],
        "/v1/responses",
        lambda fields: RESPONSE | {"include": ["message.output_text.logprobs"]} | fields,
        honoured=SAMPLING
        | {
            "include": [],
            "input": "Bye.",
            "instructions": "Be brief.",
            "max_output_tokens": 3,
            "metadata": {"a": "b"},
            "parallel_tool_calls": False,
            "previous_response_id": "resp_1",
            "reasoning": {"effort": "low"},
            "store": False,
            "text": {"format": {"type": "json_object"}},
            "tool_choice": "required",
            "tools": [],
            "top_logprobs": 2,
            "truncation": "auto",
        },
        refused={
            "background": True,
            "context_management": [{"type": "compaction"}],
            "conversation": "conv_1",
            "image": {"context_compression": "enabled"},
            "max_tool_calls": 1,
            "moderation": MODERATION,
            "prompt": {"id": "pmpt_1"},
            "prompt_cache_options": {"prewarm": True},
        },
        idle=f"{OPENAI_IDLE} access_programs background_options storage_routing stream_options",
    ),
    case(
        "response.reasoning",
        [shared_params.Reasoning],
        "/v1/responses",
        lambda fields: RESPONSE | {"reasoning": fields},
        honoured={"effort": "low"},
        refused={
            "context": "current_turn",
            "experimental": {"persistent": {"deadline": "24h"}},
            "mode": "pro",
        },
        idle="summary generate_summary",  # the whole reasoning is sent
    ),
    case(
        "response.text",
        [responses.ResponseTextConfigParam],
        "/v1/responses",
        lambda fields: RESPONSE | {"text": fields},
        honoured={"format": {"type": "json_object"}},
        idle="verbosity",  # a hint that no open model knows
    ),
    case(
        "response.tools",
        [responses.FunctionToolParam],
        "/v1/responses",
        lambda fields: RESPONSE | {"tools": [FUNCTION | fields]},
        honoured={
            "description": "Adds.",
            "name": "g",
            "output_schema": SCHEMA,
            "parameters": {},
            "strict": True,
        },
        refused={"allowed_callers": ["programmatic"], "type": "computer_use_preview"},
        idle="async defer_loading",  # a call ends the turn, and every tool is loaded
    ),
    case(
        "decision",
        [DecisionCreateParams],
        "/v1/decisions",
        lambda fields: {"input": "Hi.", "questions": [PREDICATE]} | fields,
        honoured={"input": "Bye.", "questions": [PREDICATE] * 2, "prompt_cache_key": "a"},
        idle="model safety_identifier prompt_cache_options",  # every prefix is cached
    ),
    case(
        "message",
        [
            messages.MessageCreateParamsStreaming,
            beta.message_create_params.MessageCreateParamsStreaming,
            beta.MessageCountTokensParams,
        ],
        "/v1/messages",
        lambda fields: MESSAGE | fields,
        honoured=SAMPLING
        | {
            "max_tokens": 3,
            "messages": ask("Bye."),
            "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "output_format": {"type": "json_schema", "schema": SCHEMA},
            "stop_sequences": ["a"],
            "system": "Be brief.",
            "thinking": {"type": "adaptive"},
            "tool_choice": {"type": "any"},
            "tools": [],
            "top_k": 5,
        },
        refused={
            "compaction": {},
            "container": "container_1",
            "context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]},
            "mcp_servers": [{"type": "url", "name": "a", "url": "https://tools.test"}],
            "resumption": {"type": "enabled"},
            "server_timeout_minutes": 15,
            "thread": {"type": "continue", "previous_message_id": "msg_1"},
        },
        # Fallbacks follow a refusal on grounds of policy, which foveal never makes.
        idle="model metadata cache_control diagnostics inference_geo service_tier speed betas "
        "billing_policy user_profile_id workspace_id fallbacks fallback_credit_token",
    ),
    case(
        "message.output_config",
        [beta.BetaOutputConfigParam],
        "/v1/messages",
        lambda fields: MESSAGE | {"thinking": {"type": "adaptive"}, "output_config": fields},
        honoured={"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        refused={"task_budget": {"type": "tokens", "total": 20_000}},
    ),
    case(
        "message.thinking",
        [beta.BetaThinkingConfigEnabledParam, beta.BetaThinkingConfigAdaptiveParam],
        "/v1/messages",
        lambda fields: MESSAGE | {"thinking": {"type": "enabled"} | fields},
        honoured={"type": "disabled", "budget_tokens": 5, "display": "omitted"},
        idle="block_binding",  # thinking is not signed
    ),
    case(
        "message.tools",
        [beta.BetaToolParam],
        "/v1/messages",
        lambda fields: MESSAGE | {"tools": [TOOL | fields]},
        honoured={
            "description": "Adds.",
            "input_examples": [{"x": 1}],
            "input_schema": {},
            "name": "g",
            "strict": True,
        },
        refused={"allowed_callers": ["code_execution_20250825"], "type": "bash_20250124"},
        idle="cache_control defer_loading eager_input_streaming",
    ),
    case(
        "message.messages",
        [beta.BetaSystemMessageParam],
        "/v1/messages",
        lambda fields: MESSAGE | {"messages": [{"role": "system", "content": "Hi."} | fields]},
        honoured={"role": "user", "content": "Bye."},
        refused={"clear_at": "next_user_message", "output_config": {"effort": "low"}},
    ),
    case(
        "message.image",
        [beta.BetaImageBlockParam],
        "/v1/messages",
        lambda fields: MESSAGE | {"messages": ask(IMAGE | fields)},
        honoured={"type": "document", "source": {"type": "base64", "data": "AAAA"}},
        refused={"transformations": {"oversized_image": "error"}},
        idle="cache_control",
    ),
    case(
        "message.tool_result",
        [beta.BetaToolResultBlockParam],
        "/v1/messages",
        lambda fields: MESSAGE | {"messages": ask(RESULT | fields)},
        honoured={"content": "No.", "is_error": True, "status": "failed", "tool_use_id": "b"},
        refused={"status": "running", "type": "mcp_tool_result"},
        idle="cache_control toolset_name",
    ),
]


def read(path, body):
    return wire_format_of(path).routes[path].read(body)


@pytest.mark.parametrize(("types", "path", "make_body", "honoured", "refused", "idle"), CASES)
def test_every_field_has_a_fate(types, path, make_body, honoured, refused, idle):
    names = {name for typed_dict in types for name in typed_dict.__annotations__}
    assert names - honoured.keys() - refused.keys() - idle == set()
    plain = read(path, make_body({}))
    assert read(path, make_body({})) == plain
    for name, value in honoured.items():
        assert read(path, make_body({name: value})) != plain, name
    for name, value in refused.items():
        with pytest.raises(RequestError, match="not supported") as caught:
            read(path, make_body({name: value}))
        assert name in caught.value.param


def test_counting_tokens_refuses_the_same_fields():
    with pytest.raises(RequestError, match="compaction"):
        read("/v1/messages/count_tokens", MESSAGE | {"compaction": {"type": "summarize"}})


def test_values_that_change_nothing_are_accepted():
    keep_all = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    neutral = {"context_management": keep_all, "resumption": {"type": "disabled"}, "thread": None}
    assert read("/v1/messages", MESSAGE | neutral) == read("/v1/messages", MESSAGE)
