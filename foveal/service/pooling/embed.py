"""Answers a request for embeddings."""

from functools import partial

from foveal.errors import RequestError
from foveal.protocol.chat import Chat
from foveal.protocol.completion import RawPrompts
from foveal.protocol.pooling import EmbedRequest, Vectors, normalized
from foveal.service.backend import Source
from foveal.service.pooling import truncation
from foveal.service.pooling.pool import check_length, pool
from foveal.service.pooling.prompts import find_prompt, with_prompt
from foveal.service.served_model import ServedModel
from foveal.service.tasks.task import INPUTS_AT_ONCE, TaskContext
from foveal.utils import validation
from foveal.utils.concurrency import map_concurrently


async def embed(request: EmbedRequest, context: TaskContext) -> Vectors:
    """Returns [inputs, dimensions]."""
    model = context.model
    model.facts.check_task("embed")
    processor = model.inputs.processor
    pooling = processor.pooling
    assert pooling
    if request.input_type and request.instruction:
        raise RequestError(
            f"cannot be used with {request.input_type_param}. Send one.", param="instruction"
        )
    if request.dimensions:
        size = processor.family.embedding_size
        validation.integer(request.dimensions, request.dimensions_param, 1, size)
    compose = partial(
        with_prompt,
        pooling=pooling,
        prompt=find_prompt(pooling, request.input_type, request.input_type_param),
        instruction=request.instruction,
        keeps_ending=request.keeps_endings,
    )

    async def make_source(source: Source) -> Source:
        if isinstance(source, RawPrompts):
            _check_token_ids(source, model)
            if request.truncation:
                return truncation.fit_token_ids(source, request.truncation, model)
            return source
        if not processor.has_template:
            _check_is_plain(source, request)
        if request.truncation:
            source = await context.fetch(source)
            source = await truncation.fit(source, compose, request.truncation, context)
        return compose(source)

    num_repeated = len(request.instruction or "") * len(request.inputs)
    check_length(request.inputs, num_repeated, context)
    sources = await map_concurrently(make_source, request.inputs, INPUTS_AT_ONCE)
    vectors = await pool(sources, context)
    vectors = vectors[:, : request.dimensions or pooling.dimensions]
    normalize = pooling.normalize if request.normalize is None else request.normalize
    return normalized(vectors) if normalize else vectors


def _check_is_plain(chat: Chat, request: EmbedRequest) -> None:
    """Refuses what only a chat template could show, as the turns would otherwise run together."""
    num_turns = sum(message.role != "system" for message in chat.messages)
    asks_for_turn = request.keeps_endings and chat.ending == "new turn"
    if num_turns > 1 or asks_for_turn or chat.template_kwargs:
        raise RequestError(
            "needs a chat template, and this model embeds plain text. Send one text, or start the "
            "server with --chat-template.",
            param=chat.param,
            code="unsupported_parameter",
        )


def _check_token_ids(raw: RawPrompts, model: ServedModel) -> None:
    """Refuses ids that lack this model's markers, since they may well be another tokenizer's.

    LangChain sends the ids of OpenAI's by default, whose vectors would mean nothing.
    """
    if not raw.add_special_tokens:
        return
    tokenizer = model.inputs.processor.tokenizer
    (token_ids,) = raw.prompts
    markers = set(tokenizer.encode("", add_special_tokens=True))
    if markers:
        has_markers = markers <= {*token_ids[: len(markers)], *token_ids[-len(markers) :]}
    else:
        has_markers = not tokenizer.structural_ids.isdisjoint(token_ids)
    if not has_markers:
        raise RequestError(
            "these token ids lack this model's special tokens, so they may be another "
            "tokenizer's. Send text; in LangChain, set check_embedding_ctx_length=False. To embed "
            "the ids as they are, set add_special_tokens to false.",
            param=raw.param,
            code="invalid_value",
        )
