"""foveal's exceptions. A message says what was wrong, where, and what to do."""

import errno


class FovealError(Exception):
    """The base of every error that foveal raises on purpose."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param
        self.code = code

    @property
    def reason(self) -> str:
        """The message without the `param` at its start."""
        return str(self).removeprefix(f"{self.param}: ")


class ConfigError(FovealError):
    """foveal cannot start with these settings, this checkpoint or this machine."""


class RequestError(FovealError):
    """The request is at fault, and would fail again. `param` names the part."""

    def at(self, param: str) -> "RequestError":
        """Returns a copy that names the part of the request that caused it."""
        return RequestError(str(self), param=param, code=self.code)


class OverloadedError(FovealError):
    """The queue is full. The same request may be sent again shortly."""


class UnavailableError(FovealError):
    """The engine is starting, restarting or shutting down, or memory has run out."""


class EngineError(FovealError):
    """An accepted request could not be finished."""


def brief(error: BaseException) -> str:
    """Returns a library's exception as one short line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__


def quoted(text: str) -> str:
    """Quotes a caller's text, truncated so that an error never echoes a payload."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


def is_out_of_memory(error: BaseException) -> bool:
    """Says whether an allocation failed. torch and Pillow do not raise MemoryError for it."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    phrases = ("can't allocate memory", "out of memory", "can't start new thread")
    if not isinstance(error, RuntimeError | OSError):
        return False
    return any(phrase in str(error) for phrase in phrases)


def out_of_memory() -> UnavailableError:
    return UnavailableError(
        "The server ran out of memory; the request is not at fault. Try again shortly.",
        code="out_of_memory",
    )
