"""POST /v1/rerank: documents in the order of their scores, as Cohere, Jina and vLLM have it."""

import uuid
from dataclasses import dataclass
from typing import Annotated, ClassVar, NotRequired

from typing_extensions import TypedDict

from foveal.api.pooling.replies import PoolingUsage, usage_of
from foveal.api.pooling.score import ScoreOptions
from foveal.api.wire_format import Endpoint, Json, RequestContext, Route
from foveal.protocol.chat import Chat
from foveal.protocol.openai import pooling
from foveal.protocol.openai.pooling import Input
from foveal.protocol.pooling import ScoreRequest, rank
from foveal.protocol.request_model import Checked, Fields, Items, Unsupported, with_params
from foveal.utils.validation import Integer


class RerankRequest(ScoreOptions):
    unsupported: ClassVar[Unsupported] = {
        **ScoreOptions.unsupported,
        "max_chunks_per_doc": (1,),
        "rank_fields": ([], ["text"]),
        "relevant_spans": (),
        "return_embeddings": (False,),
    }

    query: Input
    documents: Items[Input]
    top_n: Annotated[int, Checked(Integer(0))] = 0  # 0 is all
    return_documents: bool = True

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        super().prepare(fields)
        if "top_k" in fields:  # Voyage's name
            fields.setdefault("top_n", fields["top_k"])

    def to_request(self) -> ScoreRequest:
        if not self.documents:
            raise pooling.no_inputs("documents")
        inputs = with_params(self.documents, "documents")
        documents = [pooling.to_chat(document, param) for document, param in inputs]
        return self.with_sides([pooling.to_chat(self.query, "query")], documents)


@dataclass(frozen=True)
class _Parsed:
    request: ScoreRequest
    top_n: int
    return_documents: bool


class RankedDocument(TypedDict):
    text: str | None


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RankedDocument]


class Reranking(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    usage: PoolingUsage


def read_request(body: Json) -> _Parsed:
    fields = RerankRequest.read(body)
    return _Parsed(fields.to_request(), fields.top_n, fields.return_documents)


async def respond(context: RequestContext, parsed: _Parsed) -> Reranking:
    scores = await context.handle.pool(parsed.request)
    results = []
    for ranked in rank(scores, parsed.top_n):
        result = RerankResult(index=ranked.index, relevance_score=ranked.score)
        if parsed.return_documents:
            document = parsed.request.documents[ranked.index]
            result["document"] = RankedDocument(text=_text_of(document))
        results.append(result)
    return Reranking(
        id=f"rerank-{uuid.uuid4().hex}",
        model=context.model,
        results=results,
        usage=usage_of(context.handle.trace),
    )


def _text_of(document: Chat) -> str | None:
    """Returns a document's text, or None if it has only media, which are not sent back."""
    texts = [part for part in document.messages[0].parts if isinstance(part, str)]
    return None if document.images and not texts else "".join(texts)


ROUTE = Route(
    Endpoint("Rank documents by a query", request=RerankRequest, reply=Reranking),
    read_request,
    respond,
)
