"""The options that choose each token, and that end an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, get_type_hints

from foveal.errors import RequestError
from foveal.utils import validation
from foveal.utils.validation import Check, Integer, Number, boolean


def _stop_strings(value: object, param: str) -> tuple[str, ...]:
    items = validation.items([value] if isinstance(value, str) else value, param)
    strings = [validation.string(item, param) for item, _ in items]
    stops = tuple(stop for stop in strings if stop)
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
    """Returns the predicted text, which may come inside OpenAI's object."""
    if isinstance(value, str):
        return value
    fields = validation.mapping(value, param)
    validation.choice(fields.get("type"), ("content",), f"{param}.type")
    content = fields.get("content")
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise validation.wrong(content, "a string or a list of text parts", f"{param}.content")
    texts = []
    for item, item_param in validation.items(content, f"{param}.content"):
        part = validation.mapping(item, item_param)
        texts.append(validation.string(part.get("text"), f"{item_param}.text"))
    return "".join(texts)


def _bad_words(value: object, param: str) -> tuple[str, ...]:
    words = tuple(validation.string(*item) for item in validation.items(value, param))
    if len(words) > 1000 or not all(len(word) <= 1000 and word.strip() for word in words):
        raise RequestError("takes at most 1,000 words of 1 to 1,000 characters.", param=param)
    return words


def _seed(value: object, param: str) -> int | None:
    seed = validation.integer(value, param, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed


def _repetition_detection(value: object, param: str) -> dict[str, int] | None:
    fields = validation.present(value, param)
    sizes = {
        name: validation.integer(fields.get(name, 0), f"{param}.{name}", 0, 10_000)
        for name in ("min_pattern_size", "max_pattern_size", "min_count")
    }
    has_unknown_names = not fields.keys() <= sizes.keys()
    is_ordered = sizes["min_pattern_size"] <= sizes["max_pattern_size"]
    has_size = sizes["max_pattern_size"] > 0
    has_count = sizes["min_count"] >= 2
    if has_unknown_names or not is_ordered or has_size != has_count:
        raise RequestError(
            "takes a max_pattern_size in tokens, a min_count of 2 or more, and perhaps a "
            "min_pattern_size.",
            param=param,
            code="invalid_value",
        )
    return sizes if has_size else None


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The sampling fields of a chat request, under the same names. `None` takes the default."""

    # Each annotation ends with the field's check. The HTTP requests get their fields from here.
    max_tokens: Annotated[int | None, Integer(1)] = None
    temperature: Annotated[float | None, Number(0, 100)] = None
    top_p: Annotated[float | None, Number(0, 1)] = None
    top_k: Annotated[int | None, Integer(-1)] = None
    min_p: Annotated[float | None, Number(0, 1)] = None
    repetition_penalty: Annotated[float | None, Number(0.01, 100)] = None
    presence_penalty: Annotated[float | None, Number(-2, 2)] = None
    frequency_penalty: Annotated[float | None, Number(-2, 2)] = None
    logit_bias: Annotated[Mapping[int, float] | None, _biases] = None
    seed: Annotated[int | None, _seed] = None
    n: Annotated[int, Integer(1, 128)] = 1
    stop: Annotated[str | Sequence[str], _stop_strings] = ()
    stop_token_ids: Annotated[Sequence[int], _token_ids] = ()
    ignore_eos: Annotated[bool, boolean] = False
    logprobs: Annotated[bool, boolean] = False
    top_logprobs: Annotated[int, Integer(0, 20)] = 0
    skip_special_tokens: Annotated[bool | None, boolean] = None
    # Text that the answer may repeat, which then comes sooner.
    prediction: Annotated[str | None, _prediction] = None
    min_tokens: Annotated[int | None, Integer(0)] = None
    bad_words: Annotated[Sequence[str], _bad_words] = ()
    no_repeat_ngram_size: Annotated[int | None, Integer(0, 10_000)] = None
    # How many of the answer's last tokens count. None counts all, and the prompt too.
    no_repeat_window: Annotated[int | None, Integer(1)] = None
    no_repeat_exempt_ids: Annotated[Sequence[int], _token_ids] = ()
    repetition_detection: Annotated[Mapping[str, int] | None, _repetition_detection] = None
    thinking_token_budget: Annotated[int, Integer(-1)] = -1  # for no limit
    include_reasoning: Annotated[bool, boolean] = True
    include_stop_str_in_output: Annotated[bool, boolean] = False
    return_token_ids: Annotated[bool, boolean] = False
    return_prompt_text: Annotated[bool, boolean] = False

    def __post_init__(self) -> None:
        for name, check in CHECKS.items():
            value = getattr(self, name)
            if value is not None or getattr(Sampling, name) is not None:
                object.__setattr__(self, name, check(value, name))
        if self.top_logprobs and not self.logprobs:
            raise RequestError("needs logprobs set to true.", param="top_logprobs")
        if self.max_tokens and (self.min_tokens or 0) > self.max_tokens:
            raise RequestError("is above max_tokens. Lower it.", param="min_tokens")


CHECKS: dict[str, Check] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Sampling, include_extras=True).items()
}
FIELD_NAMES = tuple(CHECKS)
