"""The fields that vLLM adds to a chat request."""

import gzip
import json
import re
from itertools import pairwise

import pytest

from foveal.api.openai.chat import read_request
from foveal.errors import RequestError
from tests.helpers import ask, image, picture, say
from tests.servers import error_of

HELLO = ask("Hello.")
TOOL = {"type": "function", "function": {"name": "f"}}
# Every field of vLLM's ChatCompletionRequest and its older spellings, with a value that matters.
FIELDS = {
    "add_generation_prompt": False,
    "add_special_tokens": True,
    "allowed_token_ids": [1],
    "bad_words": ["a"],
    "best_of": 2,
    "cache_salt": "a",
    "chat_template": "{{ 1 }}",
    "chat_template_kwargs": {"a": 1},
    "continue_final_message": True,
    "documents": [{"text": "a"}],
    "ec_transfer_params": {"a": 1},
    "echo": True,
    "frequency_penalty": 1,
    "guided_choice": ["a"],
    "guided_grammar": 'root ::= "a"',
    "guided_json": {"type": "object"},
    "guided_regex": "a",
    "guided_whitespace_pattern": " ",
    "ignore_eos": True,
    "include_reasoning": False,
    "include_stop_str_in_output": True,
    "kv_transfer_params": {"a": 1},
    "length_penalty": 2,
    "logit_bias": {"1": 1},
    "logits_processors": ["a"],
    "logprob_token_ids": [1],
    "logprobs": False,
    "max_completion_tokens": 5,
    "max_tokens": 5,
    "media_io_kwargs": {"video": {"fps": 1}},
    "messages": ask("Another."),
    "min_p": 0.5,
    "min_tokens": 2,
    "mm_payload": "metadata",
    "mm_processor_kwargs": {"max_pixels": 1000},
    "n": 2,
    "no_repeat_ngram_size": 3,
    "parallel_tool_calls": False,
    "presence_penalty": 1,
    "priority": 1,
    "prompt_logprobs": 1,
    "reasoning_effort": "none",
    "repetition_detection": {"max_pattern_size": 5, "min_count": 3},
    "repetition_penalty": 2,
    "request_id": "a",
    "response_format": {"type": "json_object"},
    "return_mm_kwargs": False,
    "return_prompt_text": True,
    "return_token_ids": True,
    "return_token_offsets": True,
    "return_tokens_as_token_ids": True,
    "routed_experts_prompt_start": 1,
    "seed": 1,
    "skip_special_tokens": False,
    "stop": ["a"],
    "stop_token_ids": [1],
    "stream": True,
    "stream_interval": 2,
    "stream_options": {"continuous_usage_stats": True},
    "structural_tag": "{}",
    "structured_outputs": {"regex": "a"},
    "temperature": 2,
    "thinking_token_budget": 5,
    "tool_choice": "none",
    "tools": [{"type": "function", "function": {"name": "g"}}],
    "top_k": 2,
    "top_logprobs": 2,
    "top_p": 0.5,
    "truncate_prompt_tokens": 5,
    "truncation_side": "left",
    "use_beam_search": True,
    "vllm_xargs": {"ngram_size": 3},
    "watermarking": True,
}


REFUSED = [
    "add_special_tokens",
    "allowed_token_ids",
    "best_of",
    "chat_template",
    "documents",
    "ec_transfer_params",
    "echo",
    "guided_whitespace_pattern",
    "kv_transfer_params",
    "length_penalty",
    "logits_processors",
    "logprob_token_ids",
    "mm_payload",
    "priority",
    "prompt_logprobs",
    "return_mm_kwargs",
    "return_token_offsets",
    "return_tokens_as_token_ids",
    "routed_experts_prompt_start",
    "stream_interval",
    "structural_tag",
    "truncate_prompt_tokens",
    "truncation_side",
    "use_beam_search",
    "watermarking",
]
USUAL = {"messages": HELLO, "tools": [TOOL], "tool_choice": "required", "logprobs": True}


@pytest.mark.parametrize("name", sorted(FIELDS.keys() - REFUSED))
def test_an_honoured_field_changes_the_request(name):
    """The route itself reads `model`, and `user` and `session_id` are only labels."""
    assert read_request(USUAL | {name: FIELDS[name]}) != read_request(USUAL)


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_field_is_refused_by_name(name):
    with pytest.raises(RequestError) as refusal:
        read_request(USUAL | {name: FIELDS[name]})
    assert (refusal.value.param, refusal.value.code) == (name, "unsupported_parameter")


def token_ids(server, messages=HELLO, **fields):
    return server.post(messages, return_token_ids=True, **fields).json()["choices"][0]["token_ids"]


def test_tokens_and_the_prompt_are_returned_whole_and_in_a_stream(server):
    chat, asked = ask(image(picture(), "original"), "Hi."), {"return_token_ids": True}
    tokenized = server.http.post("/tokenize", json={"messages": chat}).json()
    whole = server.post(chat, return_prompt_text=True, **asked).json()
    assert whole["prompt_token_ids"] == tokenized["tokens"]
    assert "Hi." in whole["prompt_text"]
    first, *rest = server.chat(chat, stream=True, **asked)
    assert first.prompt_token_ids == tokenized["tokens"]
    streamed = [i for chunk in rest for i in chunk.choices[0].token_ids]
    assert streamed == whole["choices"][0]["token_ids"]
    assert len(streamed) == 12


def test_every_chunk_can_have_the_usage_so_far(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [c.usage.completion_tokens for c in server.chat(HELLO, True, stream_options=options)]
    assert counts == sorted(counts)
    assert counts[-1] == 12


def test_min_tokens_holds_off_the_end(server):
    stops = {"stop_token_ids": [70], "logit_bias": {"70": 100}}
    assert token_ids(server, **stops) == [70]
    assert token_ids(server, min_tokens=5, **stops).index(70) == 5


def test_a_bad_word_is_never_written(server):
    x, y = server.http.post("/tokenize", json={"prompt": "XY"}).json()["tokens"][-2:]
    fields = {"logit_bias": {x: 100, y: 100}, "max_tokens": 60, "temperature": 9, "seed": 1}
    assert "XY" in server.say(HELLO, **fields)
    assert re.fullmatch("Y*X+", server.say(HELLO, bad_words=["XY"], **fields))


@pytest.mark.parametrize("fields", [{"no_repeat_ngram_size": 2}, {"vllm_xargs": {"ngram_size": 2}}])
def test_no_ngram_comes_twice(server, fields):
    pairs = list(pairwise(token_ids(server, logit_bias={"70": 100}, max_tokens=40, **fields)))
    assert len(set(pairs)) == 39
    assert (70, 70) in pairs


def test_a_loop_ends_with_a_reason_that_says_so(server):
    detection = {"max_pattern_size": 4, "min_count": 5}
    reply = server.post(HELLO, logit_bias={"70": 100}, repetition_detection=detection).json()
    assert reply["choices"][0]["finish_reason"] == "repetition"
    assert reply["usage"]["completion_tokens"] == 5


def test_a_stop_string_is_kept_on_request(server):
    fields = {"guided_regex": "abcdef", "ignore_eos": False, "stop": ["cd"]}
    assert server.say(HELLO, **fields) == "ab"
    assert server.say(HELLO, include_stop_str_in_output=True, **fields) == "abcd"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"guided_choice": ["yes"]}, "yes"),
        ({"guided_json": '{"const": 7}'}, "7"),
        ({"guided_grammar": 'root ::= "a" next\nnext ::= "b"'}, "ab"),
        ({"structured_outputs": {"grammar": 'start: "a" "c"'}}, "ac"),
    ],
)
def test_each_spelling_of_a_constraint_is_enforced(server, fields, text):
    assert server.say(HELLO, ignore_eos=False, **fields).strip() == text


def test_a_seed_of_minus_one_is_a_new_one_each_time(server):
    assert len({server.say(HELLO, seed=-1, temperature=5) for _ in range(3)}) == 3


def test_the_prompt_ends_as_asked(server):
    def prompt(messages, **fields):
        return server.http.post("/tokenize", json={"messages": messages} | fields).json()["prompt"]

    begun, goes_on = [*HELLO, say("assistant", "It is")], {"continue_final_message": True}
    assert prompt(HELLO) == prompt(HELLO, add_generation_prompt=False) + "Assistant:"
    assert prompt(begun, **goes_on) == prompt(HELLO) + " It is"
    raw = {"prompt": prompt(begun, **goes_on), "max_tokens": 12, "ignore_eos": True}
    (choice,) = server.http.post("/v1/completions", json=raw).json()["choices"]
    assert server.say(begun, **goes_on) == choice["text"]
    assert server.refusal(begun, add_generation_prompt=True, **goes_on)["param"] in goes_on


def test_pixel_limits_reach_the_image_processor(server):
    def cost(**fields):
        body = {"messages": ask(image(picture(size=(300, 300))))} | fields
        return server.http.post("/tokenize", json=body).json()["images"][0]["tokens"]

    assert cost(mm_processor_kwargs={"size": {"longest_edge": 32}}) < cost()
    error = server.refusal(ask(image(picture())), mm_processor_kwargs={"max_soft_tokens": 70})
    assert "max_soft_tokens" in error["message"]


def test_what_clients_send_unasked_changes_nothing(server):
    fields = {"reasoning_effort": "high", "store": True, "spaces_between_special_tokens": False}
    assert server.say(HELLO, **fields) == server.say(HELLO)


def test_a_long_prompt_is_refused_in_the_words_that_agents_look_for(server):
    error = server.refusal(ask("word " * 5000))
    assert "this model's maximum context length is" in error["message"].lower()


def test_a_gzip_body_is_limited_by_its_unpacked_size(server):
    def post(data):
        headers = {"Content-Encoding": "gzip", "Content-Type": "application/json"}
        return server.http.post("/v1/chat/completions", content=data, headers=headers)

    packed = gzip.compress(json.dumps(server.body(HELLO)).encode())
    assert post(packed).json()["choices"][0]["message"]["content"] == server.say(HELLO)
    assert "gzip" in error_of(post(packed[:-9]), 400)["message"]
    assert error_of(post(gzip.compress(bytes(2**28), 1)), 413)["code"] == "request_too_large"
