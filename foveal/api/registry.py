"""The wire formats that the server speaks."""

from foveal.api.anthropic import ANTHROPIC
from foveal.api.ollama import OLLAMA
from foveal.api.openai import OPENAI
from foveal.api.pooling import POOLING
from foveal.api.wire_format import WireFormat

WIRE_FORMATS = [OPENAI, ANTHROPIC, POOLING, OLLAMA]


def wire_format_of(path: str) -> WireFormat:
    """Returns the format that owns a path. Every other path gets OpenAI's errors."""
    return next((wire for wire in WIRE_FORMATS if wire.owns(path)), OPENAI)
