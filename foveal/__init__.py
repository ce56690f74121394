"""A vision-language server. docs/compatibility.md lists its public surface."""

import importlib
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
from foveal.protocol.sampling import Sampling
from foveal.utils import system

if TYPE_CHECKING:
    from foveal.llm.async_model import AsyncModel
    from foveal.llm.model import Model
    from foveal.llm.questions import Decision, Question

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


# These are imported on first use, so that the engine works where no HTTP library is installed.
_MODULES = {
    "AsyncModel": "async_model",
    "Model": "model",
    "Decision": "questions",
    "Question": "questions",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'foveal' has no attribute {name!r}")
    system.check_supported()
    return getattr(importlib.import_module(f"foveal.llm.{_MODULES[name]}"), name)
