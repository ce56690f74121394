"""Reads vLLM's `--speculative-config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foveal.config.kinds import COUNT_OR_NONE, text
from foveal.errors import ConfigError

FLAG = "--speculative-config"
_NUM_DRAFTER_TOKENS = 3
_VERIFIER_KEYS = ("rejection_sample_method", "acceptance_method")
# The ways to verify drafts that leave the model's own distribution as it is.
_EXACT_VERIFIERS = ("standard", "strict", "probabilistic", "block", "rejection_sampler")
_KINDS = {
    "method": text("METHOD"),
    "model": text("MODEL"),
    "revision": text("REVISION"),
    "num_speculative_tokens": COUNT_OR_NONE,
}


@dataclass(frozen=True)
class SpeculativeConfig:
    """Where drafts should come from, beside n-grams and predictions, which are always used."""

    method: str = "ngram"
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = None
    idle_keys: tuple[str, ...] = ()  # that tune vLLM's own machinery

    @classmethod
    def read(cls, entries: Mapping[str, Any]) -> "SpeculativeConfig":
        given = {key: value for key, value in entries.items() if value is not None}
        for key in _VERIFIER_KEYS:
            if given.pop(key, "standard") not in _EXACT_VERIFIERS:
                raise ConfigError(
                    f"{key} in {FLAG} is not supported; leave it out, as foveal takes only the "
                    "drafts that the model would have written."
                )
        values = {
            key: kind.read(given.pop(key), f"{key} in {FLAG}")
            for key, kind in _KINDS.items()
            if key in given
        }
        if values.get("model") in ("ngram", "[ngram]"):  # as older releases of vLLM had it
            del values["model"]
        if "model" in values:
            values.setdefault("method", "draft_model")
        return cls(**values, idle_keys=tuple(given))

    @property
    def is_mtp(self) -> bool:
        """Whether it asks for multi-token prediction, by any of vLLM's names for that."""
        return self.method == "mtp" or self.method.endswith("_mtp")

    @property
    def names_a_drafter(self) -> bool:
        """Whether its method is one that foveal has a drafter for, with some models."""
        return self.is_mtp or self.method == "draft_model"

    @property
    def num_drafter_tokens(self) -> int:
        count = self.num_speculative_tokens
        return _NUM_DRAFTER_TOKENS if count is None else count
