"""The routes that embed and score. One set takes the shapes of OpenAI, vLLM, Cohere and Jina."""

from foveal.api import sse
from foveal.api.openai.errors import OpenAIErrorBody, error_body
from foveal.api.pooling import cohere, embeddings, rerank, score
from foveal.api.wire_format import WireFormat

POOLING = WireFormat(
    routes={
        "/v1/embeddings": embeddings.ROUTE,
        "/v1/embed": cohere.V1_ROUTE,
        "/v2/embed": cohere.V2_ROUTE,
        "/rerank": rerank.ROUTE,
        "/v1/rerank": rerank.ROUTE,
        "/v2/rerank": rerank.ROUTE,
        "/score": score.ROUTE,
        "/v1/score": score.ROUTE,
    },
    error_body=error_body,
    error_type=OpenAIErrorBody,
    last_event="",  # none of them streams
    error_event=sse.event,
)
