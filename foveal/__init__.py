"""A vision-language server. docs/compatibility.md lists its public surface."""

from typing import TYPE_CHECKING, Any

from foveal.config.settings import Settings
from foveal.errors import (
    ConfigError,
    EngineError,
    FovealError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from foveal.protocol.outputs import CallDelta, FunctionCall, Logprob, Piece, Ranked, Reply, Usage
from foveal.protocol.questions import Decision, Question
from foveal.protocol.sampling import Sampling
from foveal.utils import system

if TYPE_CHECKING:
    from foveal.llm.async_model import AsyncModel
    from foveal.llm.model import Model

__all__ = [
    "AsyncModel",
    "CallDelta",
    "ConfigError",
    "Decision",
    "EngineError",
    "FovealError",
    "FunctionCall",
    "Logprob",
    "Model",
    "OverloadedError",
    "Piece",
    "Question",
    "Ranked",
    "Reply",
    "RequestError",
    "Sampling",
    "Settings",
    "UnavailableError",
    "Usage",
]


def __getattr__(name: str) -> Any:
    # These are imported on first use, so that the engine works where no HTTP library is installed.
    if name in ("AsyncModel", "Model"):
        system.check_supported()
        from foveal.llm import model

        return getattr(model, name)
    raise AttributeError(f"module 'foveal' has no attribute {name!r}")
