"""Answers a request for scores: a reranker's own, or the cosines of an embedding model."""

from functools import partial
from itertools import cycle

import numpy as np

from foveal.config.pooling import PoolingConfig
from foveal.protocol.chat import Chat
from foveal.protocol.pooling import ScoreRequest, Vectors, normalized
from foveal.service.pooling import truncation
from foveal.service.pooling.pool import check_length, pool
from foveal.service.pooling.prompts import as_pair, find_prompt, with_prompt
from foveal.service.tasks.task import INPUTS_AT_ONCE, TaskContext
from foveal.utils.concurrency import map_concurrently

_Input = tuple[Chat, truncation.Compose]


async def score(request: ScoreRequest, context: TaskContext) -> Vectors:
    """Returns a score for each document."""
    context.model.facts.check_task("score")
    pooling = context.model.inputs.processor.pooling
    assert pooling
    num_repeated = len(request.instruction or "") * len(request.queries)
    if pooling.is_reranker and len(request.queries) == 1:  # it reads both again with each document
        num_repeated *= len(request.documents)
        num_repeated += request.queries[0].count_characters() * (len(request.documents) - 1)
    check_length(request.inputs, num_repeated, context)

    keeps_end = request.truncation is not None and request.truncation.keeps_end
    queries = await _load(request.queries, request.max_tokens_per_query, keeps_end, context)
    documents = await _load(request.documents, request.max_tokens_per_doc, keeps_end, context)
    compare = _judge_pairs if pooling.is_reranker else _find_cosines
    return await compare(queries, documents, request, pooling, context)


async def _load(
    chats: tuple[Chat, ...], max_tokens: int | None, keeps_end: bool, context: TaskContext
) -> list[Chat]:
    """Fetches each one's files, and cuts its text if there is a limit."""

    async def load(chat: Chat) -> Chat:
        if max_tokens:
            chat, _ = await truncation.cut_text(chat, max_tokens, context.model, keeps_end)
        return await context.fetch(chat)

    return await map_concurrently(load, chats, INPUTS_AT_ONCE)


async def _judge_pairs(
    queries: list[Chat],
    documents: list[Chat],
    request: ScoreRequest,
    pooling: PoolingConfig,
    context: TaskContext,
) -> Vectors:
    def compose(query: Chat, document: Chat) -> Chat:
        return with_prompt(as_pair(query, document), pooling, instruction=request.instruction)

    pairs = zip(cycle(queries), documents)
    inputs: list[_Input] = [(document, partial(compose, query)) for query, document in pairs]
    logits = await _pool(inputs, request, context)
    margins = logits[:, 0]
    if len(pooling.score_tokens) == 2:
        margins = margins - logits[:, 1]
    scores: Vectors = np.exp(-np.logaddexp(0, -margins)) if request.use_activation else margins
    return scores


async def _find_cosines(
    queries: list[Chat],
    documents: list[Chat],
    request: ScoreRequest,
    pooling: PoolingConfig,
    context: TaskContext,
) -> Vectors:
    as_query = partial(
        with_prompt,
        pooling=pooling,
        prompt=find_prompt(pooling, "query", ""),
        instruction=request.instruction,
    )
    as_document = partial(with_prompt, pooling=pooling, prompt=find_prompt(pooling, "document", ""))
    inputs: list[_Input] = [(query, as_query) for query in queries]
    inputs += [(document, as_document) for document in documents]
    vectors = await _pool(inputs, request, context)
    vectors = normalized(vectors[:, : pooling.dimensions])
    cosines: Vectors = (vectors[: len(queries)] * vectors[len(queries) :]).sum(1).clip(-1, 1)
    return cosines


async def _pool(inputs: list[_Input], request: ScoreRequest, context: TaskContext) -> Vectors:
    async def make_chat(one: _Input) -> Chat:
        chat, compose = one
        if request.truncation:
            chat = await truncation.fit(chat, compose, request.truncation, context)
        return compose(chat)

    return await pool(await map_concurrently(make_chat, inputs, INPUTS_AT_ONCE), context)
