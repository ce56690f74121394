"""Reads vLLM's `--speculative-config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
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
        unread = {key: value for key, value in entries.items() if value is not None}
        for key in _VERIFIER_KEYS:
            if unread.pop(key, "standard") not in _EXACT_VERIFIERS:
                raise ConfigError(
                    f"{key} in {FLAG} is not supported; leave it out, as foveal takes only the "
                    "drafts that the model would have written."
                )
        values = {
            key: kind.read(unread.pop(key), f"{key} in {FLAG}")
            for key, kind in _KINDS.items()
            if key in unread
        }
        if values.get("model") in ("ngram", "[ngram]"):  # as older releases of vLLM had it
            del values["model"]
        if "model" in values:
            values.setdefault("method", "draft_model")
        idle_keys = list(unread)
        if values.get("method", "ngram") == "ngram" or "model" not in values:
            idle_keys += [key for key in ("model", "revision") if key in values]
        return cls(**values, idle_keys=tuple(idle_keys))

    def names_own_head(self, model: str) -> bool:
        """Says whether it asks for the drafter that is inside the checkpoint `model`."""
        if self.model is None:
            return self.is_mtp
        return self.names_a_drafter and _resolve(self.model) == _resolve(model)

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


def _resolve(name: str) -> Path:
    return Path(name).expanduser().resolve()
