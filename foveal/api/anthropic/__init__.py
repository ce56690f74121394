"""Anthropic's wire format: messages, and counting their tokens."""

from functools import partial

from foveal.api import sse
from foveal.api.anthropic import messages
from foveal.api.anthropic.errors import AnthropicErrorBody, error_body
from foveal.api.wire_format import WireFormat

ANTHROPIC = WireFormat(
    routes={
        "/v1/messages": messages.ROUTE,
        "/v1/messages/count_tokens": messages.COUNT_TOKENS_ROUTE,
    },
    error_body=error_body,
    error_type=AnthropicErrorBody,
    last_event=messages.LAST_EVENT,
    error_event=partial(sse.event, name="error"),
)
