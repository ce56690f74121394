"""POST /score: vLLM's scores of pairs, in the order that they were sent."""

import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import SkipValidation
from typing_extensions import TypedDict

from foveal.api.pooling.replies import PoolingUsage, usage_of
from foveal.api.wire_format import Endpoint, Json, RequestContext, Route
from foveal.errors import RequestError
from foveal.protocol.chat import Chat
from foveal.protocol.openai import pooling
from foveal.protocol.openai.pooling import InputObject, PoolingOptions
from foveal.protocol.pooling import ScoreRequest
from foveal.protocol.request_model import Checked
from foveal.utils import validation

_Side = SkipValidation[str | InputObject | list[str | InputObject] | None]
_QUERY_NAMES = ("queries", "text_1", "data_1")
_DOCUMENT_NAMES = ("documents", "items", "text_2", "data_2")


class ScoreOptions(PoolingOptions):
    """The fields that /score and /rerank share."""

    use_activation: bool = True
    # As in vLLM, 0 is no limit.
    max_tokens_per_query: Annotated[int, Checked(validation.Integer(0))] = 0
    max_tokens_per_doc: Annotated[int, Checked(validation.Integer(0))] = 0

    def with_sides(self, queries: Sequence[Chat], documents: Sequence[Chat]) -> ScoreRequest:
        return ScoreRequest(
            queries=tuple(map(self.with_options, queries)),
            documents=tuple(map(self.with_options, documents)),
            instruction=self.instruction or None,
            use_activation=self.use_activation,
            truncation=self.to_truncation(),
            max_tokens_per_query=self.max_tokens_per_query or None,
            max_tokens_per_doc=self.max_tokens_per_doc or None,
        )


class ScorePairsRequest(ScoreOptions):
    queries: _Side = None
    text_1: _Side = None
    data_1: _Side = None
    documents: _Side = None
    items: _Side = None
    text_2: _Side = None
    data_2: _Side = None

    def to_request(self) -> ScoreRequest:
        queries = self._read_side(_QUERY_NAMES)
        documents = self._read_side(_DOCUMENT_NAMES)
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries for {len(documents)} documents. Send one query, "
                "or one for each document.",
                code="invalid_value",
            )
        return self.with_sides(queries, documents)

    def _read_side(self, names: tuple[str, ...]) -> list[Chat]:
        sent = [name for name in names if name in self.model_fields_set]
        if len(sent) > 1:
            raise RequestError(f"cannot be used with {sent[0]}. Send one of them.", param=sent[1])
        name = sent[0] if sent else names[0]
        value = getattr(self, name)
        if value == []:
            raise pooling.no_inputs(name)
        inputs = validation.one_or_many(value, name)
        return [pooling.read_input(one, param) for one, param in inputs]


class Score(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class ScoreList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Score]
    usage: PoolingUsage


def read_request(body: Json) -> ScoreRequest:
    return ScorePairsRequest.read(body).to_request()


async def respond(context: RequestContext, request: ScoreRequest) -> ScoreList:
    scores = await context.handle.pool(request)
    return ScoreList(
        id=f"score-{uuid.uuid4().hex}",
        object="list",
        created=int(time.time()),
        model=context.model,
        data=[
            Score(index=index, object="score", score=score)
            for index, score in enumerate(scores.tolist())
        ],
        usage=usage_of(context.handle.trace),
    )


ROUTE = Route(
    Endpoint("Score pairs of a query and a document", request=ScorePairsRequest, reply=ScoreList),
    read_request,
    respond,
)
