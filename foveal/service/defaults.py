"""Gives a request the server's defaults for sampling."""

import itertools
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from foveal.config.files import read_json
from foveal.config.settings import Settings
from foveal.errors import ConfigError, RequestError
from foveal.protocol.sampling import Sampling

_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class SamplingDefaults:
    def __init__(self, settings: Settings, generation_config: dict[str, Any]) -> None:
        """Takes the checkpoint's config, which `--generation-config` may replace."""
        source, overrides = settings.generation_config, settings.override_generation_config or {}
        if unknown := overrides.keys() - {*_NAMES, "do_sample", "max_new_tokens"}:
            raise ConfigError(
                f"--override-generation-config cannot set {min(unknown)}; it takes do_sample, "
                f"max_new_tokens, {', '.join(_NAMES)}."
            )
        # A checkpoint's own max_new_tokens is meant for transformers' examples, and is no cap.
        stated: dict[str, Any] = generation_config | {"max_new_tokens": None}
        if source != "auto":
            own = (
                {}
                if source == "vllm"
                else read_json(Path(source, "generation_config.json"), source)
            )
            stated = {"do_sample": True} | own
        stated |= {"do_sample": True} | overrides if "temperature" in overrides else overrides
        self._values = {name: stated[name] for name in _NAMES if stated.get(name) is not None}
        self._samples, self._max_tokens = stated.get("do_sample"), stated.get("max_new_tokens")
        self._seed, self._numbers = settings.seed, itertools.count()
        try:
            Sampling(max_tokens=self._max_tokens, **self._values)
        except RequestError as error:
            raise ConfigError(f"The generation config's {error}") from None

    def fill(self, sampling: Sampling) -> Sampling:
        """Fills the fields that the caller left unset."""
        defaults: dict[str, Any] = {"temperature": 1.0} | self._values
        # A greedy checkpoint stays greedy, unless the caller set a field that only sampling uses.
        asks_for_variety = (
            sampling.n > 1
            or sampling.top_p not in (None, 1)
            or (sampling.top_k or 0) > 0
            or sampling.min_p
        )
        if not (self._samples or asks_for_variety):
            defaults["temperature"] = 0.0
        if self._seed is not None:
            defaults["seed"] = random.Random(f"{self._seed} {next(self._numbers)}").getrandbits(63)
        changes = {name: v for name, v in defaults.items() if getattr(sampling, name) is None}
        if cap := self._max_tokens:
            changes["max_tokens"] = min(sampling.max_tokens or cap, cap)
            changes["min_tokens"] = min(sampling.min_tokens, cap)
        return replace(sampling, **changes)
