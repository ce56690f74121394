"""Gives a request the server's defaults for sampling, from a generation config."""

import itertools
import json
import random
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from foveal.config.files import read_json
from foveal.config.settings import Settings
from foveal.errors import ConfigError, RequestError
from foveal.protocol.sampling import Sampling
from foveal.utils import validation

GenerationConfig = Mapping[str, Any]

# The entries that are a request's defaults, each with the request's name for it.
_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
_HONOURED = ("do_sample", "max_new_tokens", *_FIELDS, "suppress_tokens", "bad_words_ids")
# The other entries that change transformers' answers, each with the value at which it does not.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": [],
    "begin_suppress_tokens": [],
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "watermarking_config": None,
}


class SamplingDefaults:
    """The defaults of a checkpoint's generation config, or of `--generation-config`.

    `generation_config` is None for a checkpoint without one, which is sampled, as in vLLM.
    """

    def __init__(self, settings: Settings, generation_config: GenerationConfig | None) -> None:
        config = _choose_config(settings, generation_config)
        _refuse_unsupported(config)
        self._do_sample = config.get("do_sample")
        self._max_tokens = config.get("max_new_tokens")
        self._values = {
            field: config[name] for name, field in _FIELDS.items() if config.get(name) is not None
        }
        self._seed = settings.seed
        self._request_numbers = itertools.count()
        try:
            Sampling(max_tokens=self._max_tokens, **self._values)
            self.bad_words = _read_bad_words(config)  # token ids that no answer may contain
        except RequestError as error:
            raise ConfigError(f"The generation config's {error}") from None

    def fill(self, sampling: Sampling) -> Sampling:
        """Fills the fields that the caller left unset."""
        defaults: dict[str, Any] = {"temperature": 1.0} | self._values
        if not (self._do_sample or _asks_for_variety(sampling)):
            defaults["temperature"] = 0.0
        if self._seed is not None:
            number = next(self._request_numbers)
            defaults["seed"] = random.Random(f"{self._seed} {number}").getrandbits(63)
        changes = {
            name: value for name, value in defaults.items() if getattr(sampling, name) in (None, ())
        }
        limits = [limit for limit in (sampling.max_tokens, self._max_tokens) if limit]
        if limits:
            changes["max_tokens"] = min(limits)
            min_tokens = changes.get("min_tokens", sampling.min_tokens)
            if min_tokens:
                changes["min_tokens"] = min(min_tokens, *limits)
        return replace(sampling, **changes)


def _asks_for_variety(sampling: Sampling) -> bool:
    """Says whether the caller set a field that only sampling uses."""
    return bool(
        sampling.n > 1
        or sampling.top_p not in (None, 1)
        or (sampling.top_k or 0) > 0
        or sampling.min_p
    )


def _choose_config(
    settings: Settings, checkpoint_config: GenerationConfig | None
) -> dict[str, Any]:
    source = settings.generation_config
    config: dict[str, Any] = {"do_sample": True}
    if source == "auto" and checkpoint_config is not None:
        # A checkpoint's max_new_tokens is meant for transformers' examples, and is no cap.
        config = {**checkpoint_config, "max_new_tokens": None}
    elif source not in ("auto", "vllm"):
        config |= read_json(Path(source, "generation_config.json"), source)

    overrides = settings.override_generation_config or {}
    unknown = overrides.keys() - {*_HONOURED, *_UNSUPPORTED}
    if unknown:
        raise ConfigError(
            f"--override-generation-config cannot set {min(unknown)}; it takes "
            f"{', '.join(_HONOURED)}."
        )
    if "temperature" in overrides:
        config["do_sample"] = True
    return config | overrides


def _refuse_unsupported(config: GenerationConfig) -> None:
    names = [
        name for name, neutral in _UNSUPPORTED.items() if config.get(name) not in (None, neutral)
    ]
    if names:
        raise ConfigError(
            f"The generation config sets {' and '.join(names)}, which foveal cannot honour; to "
            f"answer without that, use --override-generation-config "
            f"'{json.dumps(dict.fromkeys(names))}'."
        )


def _read_bad_words(config: GenerationConfig) -> tuple[tuple[int, ...], ...]:
    def token_ids(value: object, param: str) -> tuple[int, ...]:
        items = validation.items(value, param)
        return tuple(validation.integer(item, param, 0, 2**20) for item, _ in items)

    suppressed = token_ids(config.get("suppress_tokens") or [], "suppress_tokens")
    listed = validation.items(config.get("bad_words_ids") or [], "bad_words_ids")
    words = [token_ids(word, param) for word, param in listed]
    # As in transformers, an answer may still end.
    eos = config.get("eos_token_id")
    eos_ids = eos if isinstance(eos, list) else [eos]
    ends = [(token_id,) for token_id in eos_ids]
    words = [word for word in words if word and word not in ends]
    words += [(token_id,) for token_id in suppressed]
    return tuple(words)
