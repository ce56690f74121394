"""Takes a request's questions through the engine together."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foveal.engine.messages import EngineCoreOutput, EngineCoreRequest
from foveal.protocol.decisions import DecisionOutput, DecisionRequest, PosedQuestion
from foveal.protocol.prompt import Prompt
from foveal.protocol.reasoning import ReasoningFormat
from foveal.protocol.sampling import Sampling
from foveal.service.context_length import prompt_too_long
from foveal.service.decisions.prompts import PromptBuilder
from foveal.service.decisions.tally import Fork, Spelling, Tally, Tokens
from foveal.service.tasks.task import TaskContext, new_request_id

if TYPE_CHECKING:
    from foveal.processors.processor import Processor

_ONE_TOKEN = Sampling(max_tokens=1, temperature=0, logprobs=True)
_ENDING_TOKENS = 64  # of a prompt, which show whether it has begun a thought
_QUERIES_AT_ONCE = 512  # whose prompts are in memory together


@dataclass(frozen=True)
class _Query:
    """A fork in one question's answer, about which the engine is asked."""

    prompt: Prompt
    tally: Tally
    fork: Fork


async def decide(request: DecisionRequest, context: TaskContext) -> DecisionOutput:
    model = context.model
    model.facts.check_task("generate")
    chats = request.inputs
    model.inputs.check_totals(chats, request.state.param)
    builder = PromptBuilder(request, context)
    has_images = any(chat.images for chat in chats)
    prompts = await context.enter_engine_with(builder.build, has_images)
    num_shared_tokens = await asyncio.to_thread(builder.count_shared_tokens, prompts)
    num_own_tokens = sum(len(prompt.token_ids) - num_shared_tokens for prompt in prompts)
    context.trace.prompt_tokens += num_shared_tokens + num_own_tokens

    tallies = []
    pending: list[_Query] = []
    processor = model.inputs.processor
    for question, prompt in zip(request.questions, prompts, strict=True):
        spellings = await asyncio.to_thread(_encode, question, prompt, processor)
        tally = Tally(len(question.spellings))
        tallies.append(tally)
        pending += [_Query(prompt, tally, fork) for fork in tally.begin(spellings)]

    parent_id = new_request_id()
    is_first = True
    while pending:
        queries = pending[:_QUERIES_AT_ONCE]
        del pending[:_QUERIES_AT_ONCE]
        outputs = await _find_logprobs(queries, parent_id, num_shared_tokens, context)
        if is_first:
            context.trace.cached_tokens += outputs[0].num_cached_tokens
            is_first = False
        for query, output in zip(queries, outputs, strict=True):
            forks = query.tally.divide(query.fork, dict(output.tokens[0].top_logprobs))
            pending += [_Query(query.prompt, query.tally, fork) for fork in forks]

    trace = context.trace
    trace.note_first_token()
    trace.completion_tokens += len(tallies)
    trace.finish_reasons.append("stop")
    return DecisionOutput(tuple(tally.distribution() for tally in tallies))


def _list_openings(tags: ReasoningFormat | None, prompt: str) -> list[str]:
    """Returns what may come before the answer, of which a thought is left empty."""
    if not tags:
        return [""]
    reasoning = tags.find_state(prompt)
    closing = tags.end + tags.gap + tags.answer_start
    if reasoning == "begun":
        return [closing]
    openings = list(dict.fromkeys(["", tags.answer_start]))
    if reasoning == "maybe":
        openings.append(tags.start + tags.gap + closing)
    return openings


def _encode(question: PosedQuestion, prompt: Prompt, processor: "Processor") -> list[Spelling]:
    """Returns the tokens of each spelling, after each opening."""
    tokenizer = processor.tokenizer
    ending = b"".join(map(tokenizer.token_bytes, prompt.token_ids[-_ENDING_TOKENS:]))
    openings = _list_openings(processor.reasoning_format, ending.decode(errors="replace"))

    # Some tokenizers put a space before a text, though not before a line within one.
    new_line = tuple(tokenizer.encode("\n"))

    def encode(text: str) -> Tokens:
        tokens = tuple(tokenizer.encode(f"\n{text}"))
        if tokens[: len(new_line)] != new_line:
            return tuple(tokenizer.encode(text))
        return tokens[len(new_line) :]

    return [
        (option, encode(opening + tokenizer.escape(spelling)))
        for option, spellings in enumerate(question.spellings)
        for spelling in spellings
        for opening in openings
    ]


async def _find_logprobs(
    queries: Sequence[_Query], parent_id: int, num_shared_tokens: int, context: TaskContext
) -> list[EngineCoreOutput]:
    """Returns the log-probabilities of each fork's next tokens."""
    model = context.model

    def make_request(query: _Query) -> EngineCoreRequest:
        prompt = query.prompt.followed_by(query.fork.token_ids)
        token_ids = query.fork.next_token_ids
        model.inputs.processor.check_token_ids(query.fork.token_ids + token_ids, "questions")
        if len(prompt.token_ids) >= model.max_model_len:
            raise prompt_too_long(
                len(prompt.token_ids), [], model.max_model_len, "questions", "Send less text"
            )
        return EngineCoreRequest(
            id=new_request_id(),
            prompt=prompt,
            sampling=_ONE_TOKEN,
            parent_id=parent_id,
            logprob_token_ids=token_ids,
            num_shared_tokens=num_shared_tokens,
        )

    requests = await asyncio.to_thread(lambda: list(map(make_request, queries)))
    return await context.run_to_end(requests)
