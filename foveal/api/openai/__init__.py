"""OpenAI's wire format: chat completions, text completions and responses, and vLLM's /tokenize."""

from foveal.api.openai import chat, completions, responses, tokenize
from foveal.api.openai.errors import error_body
from foveal.api.openai.replies import DONE
from foveal.api.wire_format import Route, WireFormat

OPENAI = WireFormat(
    routes={
        "/v1/chat/completions": Route(chat.read_request, chat.respond),
        "/v1/completions": Route(completions.read_request, completions.respond),
        "/v1/responses": Route(responses.read_with_echo, responses.respond),
        "/tokenize": Route(tokenize.read_request, tokenize.respond),
    },
    error_body=error_body,
    last_event=DONE,
)
