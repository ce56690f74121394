"""Decisions are transformers' own probabilities, and their state is computed once."""

import asyncio
from contextlib import aclosing

import pytest
import torch

from foveal import Settings
from foveal.protocol.decisions import DecisionRequest, PosedQuestion
from foveal.protocol.openai.messages import read_chat
from foveal.protocol.reasoning import THINK, THINK_AND_ANSWER
from foveal.service.core import Service
from foveal.service.decisions.decide import _list_openings
from foveal.service.trace import Trace
from tests.helpers import ask, image, picture

SHOWN = image(picture(1))
OTHER = image(picture(2))
STATE = "A parcel came back. " * 8
SPELLINGS = (("a7",), ("a8",), ("z",))


def decide(folder, request, **settings):
    async def main():
        async with aclosing(Service(Settings(model=folder, **settings))) as service:
            await service.start()
            with service.admit(Trace()) as job:
                return await job.decide(request), job.trace, service.counts

    return asyncio.run(main())


def next_probabilities(reference, messages, said=""):
    tokenizer = reference.processor.tokenizer
    inputs = reference.inputs(messages)
    if said:
        more = torch.tensor([tokenizer.encode(said, add_special_tokens=False)])
        for name in ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids"):
            if name in inputs:
                extra = {"input_ids": more, "attention_mask": more * 0 + 1}.get(name, more * 0)
                inputs[name] = torch.cat([inputs[name], extra], 1)
    with torch.no_grad():
        probabilities = reference.model(**inputs).logits[0, -1].softmax(-1)
    return {
        letter: float(probabilities[tokenizer.convert_tokens_to_ids(letter)]) for letter in "a78z"
    }


def expected_odds(reference, messages):
    first = next_probabilities(reference, messages)
    second = next_probabilities(reference, messages, "a")
    spelled = [first["a"] * second["7"], first["a"] * second["8"], first["z"]]
    return pytest.approx([probability / sum(spelled) for probability in spelled], abs=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {"enable_prefix_caching": False}),
        pytest.param("qwen2_5_vl", {"model_impl": "transformers"}, marks=pytest.mark.slow),
    ],
)
def test_questions_get_transformers_odds_and_share_their_state(cases, family, settings):
    case = cases(family)
    own_image = read_chat({"messages": ask(OTHER)}).images[0]
    texts = [f"Question {n}?" for n in range(6)]
    questions = [PosedQuestion((text,), SPELLINGS, "") for text in texts]
    questions.append(PosedQuestion((own_image, "Alike?"), SPELLINGS, ""))
    request = DecisionRequest(read_chat({"messages": ask(SHOWN, STATE)}), tuple(questions))
    output, trace, counts = decide(case.folder, request, kernels="reference", **settings)

    chats = [ask(SHOWN, f"{STATE}\n\n{text}") for text in texts]
    chats.append(ask(SHOWN, STATE, OTHER, "Alike?"))
    for distribution, chat in zip(output.answers, chats, strict=True):
        assert distribution.probabilities == expected_odds(case.reference, chat)
    num_computed = counts["prefix_queries"] - counts["prefix_hits"]
    assert num_computed < trace.prompt_tokens + 3 * 16 * len(questions) < counts["prefix_queries"]


def test_a_template_that_always_begins_to_think_has_the_thought_closed(cases):
    folder = cases("qwen3").folder
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    question = PosedQuestion(("So?",), (("a",), ("z",)), "")
    request = DecisionRequest(read_chat({"messages": ask("Go.")}), (question,))
    thinking = {"chat_template": template + "<think>", "reasoning_parser": "qwen3"}
    output, _, _ = decide(folder, request, kernels="reference", **thinking)

    reference = cases("qwen3").reference
    tokenizer = reference.processor
    token_ids = tokenizer.encode("Go.\n\nSo?<think>") + tokenizer.encode("</think>\n\n")
    with torch.no_grad():
        logits = reference.model(torch.tensor([token_ids])).logits[0, -1]
    expected = logits[tokenizer.convert_tokens_to_ids(["a", "z"])].softmax(-1).tolist()
    assert output.answers[0].probabilities == pytest.approx(expected, abs=1e-4)


def test_the_answer_is_read_where_the_models_own_format_has_it():
    assert _list_openings(THINK_AND_ANSWER, "<think>\n") == ["</think><answer>"]
    assert _list_openings(THINK_AND_ANSWER, "</think>") == ["", "<answer>"]
    assert _list_openings(THINK, "assistant") == ["", "<think>\n\n</think>\n\n"]
