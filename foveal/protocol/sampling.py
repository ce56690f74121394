"""The options that choose each token, and that end an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from foveal.errors import RequestError
from foveal.utils import validation


def _stop_strings(value: object, param: str) -> tuple[str, ...]:
    listed = validation.items([value] if isinstance(value, str) else value, param)
    stops = tuple(filter(None, (validation.string(item, param) for item, _ in listed)))
    if len(stops) > 64 or any(len(stop) > 1000 for stop in stops):
        raise RequestError("takes at most 64 strings of 1,000 characters each.", param=param)
    return stops


def _token_ids(value: object, param: str) -> tuple[int, ...]:
    return tuple(validation.integer(item, param, 0) for item, _ in validation.items(value, param))


def _biases(value: object, param: str) -> dict[int, float]:
    biases = {}
    for key, bias in validation.mapping(value, param).items():
        if not (str(key).isdecimal() and len(str(key)) < 10):
            raise RequestError('its keys must be token ids, as in {"198": -100}.', param=param)
        biases[int(key)] = validation.number(bias, param, -100, 100)
    return biases


def _prediction(value: object, param: str) -> str:
    """Takes the text, or OpenAI's object that holds it."""
    if isinstance(value, str):
        return value
    given = validation.mapping(value, param)
    validation.choice(given.get("type"), ("content",), f"{param}.type")
    if isinstance(content := given.get("content"), str):
        return content
    return "".join(
        validation.string(validation.mapping(part, own).get("text"), f"{own}.text")
        for part, own in validation.items(content, f"{param}.content")
    )


_CHECKS: dict[str, Any] = {
    "max_tokens": partial(validation.integer, low=1),
    "temperature": partial(validation.number, low=0, high=100),
    "top_p": partial(validation.number, low=0, high=1),
    "top_k": partial(validation.integer, low=-1),
    "min_p": partial(validation.number, low=0, high=1),
    "repetition_penalty": partial(validation.number, low=0.01, high=100),
    "presence_penalty": partial(validation.number, low=-2, high=2),
    "frequency_penalty": partial(validation.number, low=-2, high=2),
    "logit_bias": _biases,
    "seed": partial(validation.integer, low=-(2**63), high=2**64 - 1),
    "n": partial(validation.integer, low=1, high=128),
    "stop": _stop_strings,
    "stop_token_ids": _token_ids,
    "ignore_eos": validation.boolean,
    "logprobs": validation.boolean,
    "top_logprobs": partial(validation.integer, low=0, high=20),
    "skip_special_tokens": validation.boolean,
    "prediction": _prediction,
}
FIELD_NAMES = tuple(_CHECKS)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The sampling fields of a chat request, under the same names. `None` takes the default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    skip_special_tokens: bool | None = None
    prediction: str | None = None  # text that the answer may repeat, which then comes sooner

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            value = getattr(self, name)
            if value is not None or getattr(Sampling, name) is not None:
                object.__setattr__(self, name, check(value, name))
        if self.top_logprobs and not self.logprobs:
            raise RequestError("needs logprobs set to true.", param="top_logprobs")


def with_defaults(sampling: Sampling, generation_config: Mapping[str, Any]) -> Sampling:
    """Fills the fields that the caller left unset from the checkpoint's generation config."""
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    defaults = {"temperature": 1.0} | {
        name: generation_config[name] for name in names if generation_config.get(name) is not None
    }
    # A greedy checkpoint stays greedy, unless the caller set a field that only sampling uses.
    asks_for_variety = (
        sampling.n > 1
        or sampling.top_p not in (None, 1)
        or (sampling.top_k or 0) > 0
        or sampling.min_p
    )
    if not generation_config.get("do_sample") and not asks_for_variety:
        defaults["temperature"] = 0.0
    unset: dict[str, Any] = {k: v for k, v in defaults.items() if getattr(sampling, k) is None}
    return replace(sampling, **unset)
