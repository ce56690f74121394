"""OpenAI's wire format: chat completions, text completions and responses, and vLLM's /tokenize."""

from foveal.api.openai import chat, completions, responses, tokenize
from foveal.api.openai.errors import error_body
from foveal.api.openai.replies import DONE
from foveal.api.wire_format import WireFormat

OPENAI = WireFormat(
    handlers={
        "/v1/chat/completions": chat.handle,
        "/v1/completions": completions.handle,
        "/v1/responses": responses.handle,
        "/tokenize": tokenize.handle,
    },
    error_body=error_body,
    last_event=DONE,
)
