"""The options that choose each token, and that end an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


def _bad_words(value: object, param: str) -> tuple[str, ...]:
    words = tuple(validation.string(*item) for item in validation.items(value, param))
    if len(words) > 1000 or not all(len(word) <= 1000 and word.strip() for word in words):
        raise RequestError("takes at most 1,000 words of 1 to 1,000 characters.", param=param)
    return words


def _seed(value: object, param: str) -> int | None:
    seed = validation.integer(value, param, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed


def _repetition_detection(value: object, param: str) -> dict[str, int] | None:
    given = validation.present(value, param)
    sizes = {
        name: validation.integer(given.get(name, 0), f"{param}.{name}", 0, 10_000)
        for name in ("min_pattern_size", "max_pattern_size", "min_count")
    }
    shortest, longest, count = sizes.values()
    if given.keys() - sizes.keys() or shortest > longest or bool(longest) != (count >= 2):
        raise RequestError(
            "takes a max_pattern_size in tokens, a min_count of 2 or more, and perhaps a "
            "min_pattern_size.",
            param=param,
            code="invalid_value",
        )
    return sizes if longest else None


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
    "seed": _seed,
    "n": partial(validation.integer, low=1, high=128),
    "stop": _stop_strings,
    "stop_token_ids": _token_ids,
    "ignore_eos": validation.boolean,
    "logprobs": validation.boolean,
    "top_logprobs": partial(validation.integer, low=0, high=20),
    "skip_special_tokens": validation.boolean,
    "prediction": _prediction,
    "min_tokens": partial(validation.integer, low=0),
    "bad_words": _bad_words,
    "no_repeat_ngram_size": partial(validation.integer, low=0, high=10_000),
    "no_repeat_window": partial(validation.integer, low=1),
    "no_repeat_exempt_ids": _token_ids,
    "repetition_detection": _repetition_detection,
    "thinking_token_budget": partial(validation.integer, low=-1),
    "include_reasoning": validation.boolean,
    "include_stop_str_in_output": validation.boolean,
    "return_token_ids": validation.boolean,
    "return_prompt_text": validation.boolean,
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
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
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
    min_tokens: int | None = None
    bad_words: Sequence[str] = ()
    no_repeat_ngram_size: int | None = None
    no_repeat_window: int | None = None  # of the answer's last tokens; None takes the prompt too
    no_repeat_exempt_ids: Sequence[int] = ()
    repetition_detection: Mapping[str, int] | None = None
    thinking_token_budget: int = -1  # for no limit
    include_reasoning: bool = True
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_prompt_text: bool = False

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            value = getattr(self, name)
            if value is not None or getattr(Sampling, name) is not None:
                object.__setattr__(self, name, check(value, name))
        if self.top_logprobs and not self.logprobs:
            raise RequestError("needs logprobs set to true.", param="top_logprobs")
        if self.max_tokens and (self.min_tokens or 0) > self.max_tokens:
            raise RequestError("is above max_tokens. Lower it.", param="min_tokens")
