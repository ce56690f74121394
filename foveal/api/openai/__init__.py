"""OpenAI's wire format: chats, completions, responses and decisions, and vLLM's /tokenize."""

from foveal.api import sse
from foveal.api.openai import chat, completions, decisions, responses, tokenize
from foveal.api.openai.errors import OpenAIErrorBody, error_body
from foveal.api.openai.replies import DONE
from foveal.api.wire_format import WireFormat

OPENAI = WireFormat(
    routes={
        "/v1/chat/completions": chat.ROUTE,
        "/v1/completions": completions.ROUTE,
        "/v1/responses": responses.ROUTE,
        "/v1/responses/input_tokens": responses.INPUT_TOKENS_ROUTE,
        "/v1/decisions": decisions.ROUTE,
        "/tokenize": tokenize.ROUTE,
    },
    error_body=error_body,
    error_type=OpenAIErrorBody,
    last_event=DONE,
    error_event=sse.event,
)
