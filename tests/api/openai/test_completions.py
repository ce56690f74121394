"""`/v1/completions`, and a thinking model's two texts."""

import json

import pytest
import transformers

from tests import zoo
from tests.engines import Reference
from tests.helpers import ask, image, picture
from tests.servers import Server, error_of

PROMPTS = ["The quick brown fox", "<|im_start|>User: Why?<end_of_utterance>"]


def complete(server, prompt, **fields):
    extra = {"ignore_eos": True, "skip_special_tokens": False}
    return server.client.completions.create(
        model=server.model, prompt=prompt, extra_body=extra, **fields
    )


@pytest.mark.parametrize("prompt", PROMPTS)
def test_raw_text_or_ids_equal_transformers(server, tiny_model, prompt):
    reference = Reference(tiny_model)
    inputs = reference.processor.tokenizer(prompt, return_tensors="pt")
    ids, logprobs = reference.generate(inputs, 16)
    for form in (prompt, inputs["input_ids"][0].tolist()):
        reply = complete(server, form, logprobs=2)
        (choice,) = reply.choices
        assert (choice.text, choice.finish_reason) == (reference.processor.decode(ids), "length")
        assert reply.usage.prompt_tokens == inputs["input_ids"].numel()
        assert choice.logprobs.token_logprobs == pytest.approx(logprobs.amax(1).tolist(), abs=2e-4)
        assert {len(top) for top in choice.logprobs.top_logprobs} == {2}
    counted = server.http.post("/tokenize", json={"prompt": prompt}).json()
    assert counted["tokens"] == inputs["input_ids"][0].tolist()


def test_offsets_count_characters(server, processor):
    (word,) = processor.tokenizer.encode(" the")
    (choice,) = complete(server, "A", max_tokens=3, logprobs=0, logit_bias={word: 100}).choices
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == ([" the"] * 3, [0, 4, 8])


def test_several_prompts_stream_as_each_would_alone(server):
    options = {"n": 2, "seed": 1, "temperature": 1, "max_tokens": 7}
    alone = [complete(server, prompt, **options) for prompt in PROMPTS]
    *chunks, last = complete(
        server, PROMPTS, stream=True, stream_options={"include_usage": True}, **options
    )
    texts = [""] * 4
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for reply in alone for choice in reply.choices]
    assert last.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in alone)
    assert last.usage.completion_tokens == 28


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({}, "prompt", "is missing"),
        ({"prompt": ""}, "prompt", "is empty"),
        ({"prompt": ["a", ""]}, "prompt", "no tokens"),
        ({"prompt": [1, "a"]}, "prompt", "whole number"),
        ({"prompt": ["a", 1]}, "prompt[1]", "a string or a list"),
        ({"prompt": [10**9]}, "prompt", "token ids end at"),
        ({"prompt": "See <image>"}, "prompt", "1 image placeholders"),
        ({"prompt": "? " * 5000}, "prompt", "maximum context length is 4096"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt", "over 1,024 answers"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "not supported"),
        ({"prompt": "a", "echo": True}, "echo", "not supported"),
        ({"prompt": "a", "logprobs": 21}, "logprobs", "from 0 to 20"),
    ],
)
def test_a_bad_request_is_explained(server, fields, param, words):
    error = error_of(server.http.post("/v1/completions", content=json.dumps(fields)), 400)
    assert error["param"] == param
    assert words in error["message"]


def test_thinking_comes_apart_from_the_answer(tmp_path):
    folder = zoo.BUILDERS["qwen3"](tmp_path)
    ending = "{{ '<think>\\n</think>\\n' if enable_thinking is false else '<think>\\n' }}"
    with Server(folder, "--chat-template", zoo.template("") + ending) as server:
        word = transformers.AutoTokenizer.from_pretrained(folder).encode("a")[0]
        fields = {"max_tokens": 3, "logit_bias": {word: 100}}
        thinking = server.chat(ask("Why?"), **fields).choices[0].message
        assert (thinking.reasoning_content, thinking.content) == ("aaa", "")
        outputs = [chunk.choices[0].delta for chunk in server.chat(ask("Why?"), True, **fields)]
        opening, *thoughts = (getattr(delta, "reasoning_content", None) for delta in outputs)
        assert (opening, "".join(thoughts)) == (None, "aaa")
        direct = server.chat(ask("Why?"), chat_template_kwargs={"enable_thinking": False}, **fields)
        keys = direct.choices[0].message.to_dict().keys()
        assert keys == {"role", "content", "refusal", "annotations"}
        assert direct.choices[0].message.content == "aaa"
        assert server.refusal(ask(image(picture())))["code"] == "images_not_supported"
