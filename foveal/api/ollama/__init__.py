"""Ollama's wire format: chats, prompts, embeddings, decisions, and its lists of models."""

from typing_extensions import TypedDict

from foveal.api.ollama import chat, embed, generate, models, replies, system_one
from foveal.api.wire_format import WireFormat
from foveal.errors import FovealError


class OllamaError(TypedDict):
    error: str


def _error_body(error: FovealError, status: int) -> OllamaError:
    return OllamaError(error=str(error))


OLLAMA = WireFormat(
    routes={
        "/api/chat": chat.ROUTE,
        "/api/generate": generate.ROUTE,
        "/api/embed": embed.ROUTE,
        "/api/embeddings": embed.ONE_PROMPT_ROUTE,
        "/api/show": models.SHOW_ROUTE,
        "/v1/systemone": system_one.ROUTE,
    },
    queries={
        "/api/tags": models.TAGS_QUERY,
        "/api/ps": models.PS_QUERY,
        "/api/version": models.VERSION_QUERY,
    },
    prefix="/api/",
    error_body=_error_body,
    error_type=OllamaError,
    stream_type="application/x-ndjson",
    last_event=replies.END_OF_LAST_LINE,
    error_event=replies.to_line,
    model_fields=("model", "name"),
    default_tag=":latest",
)
