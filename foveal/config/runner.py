"""Decides whether a model generates or pools, from its files, `--runner` and `--convert`."""

from dataclasses import replace
from typing import Any

from foveal.config.families import NATIVE_TYPES, FamilySpec
from foveal.config.pooling import PoolingConfig
from foveal.config.sentence_transformers import SentenceTransformersFiles
from foveal.config.settings import Settings
from foveal.errors import ConfigError

_YES_AND_NO = ("yes", "no")


def choose_pooling(
    name: str, config: dict[str, Any], files: SentenceTransformersFiles | None, settings: Settings
) -> PoolingConfig | None:
    """Returns how the model is to pool, or None if it is to generate.

    `config` is its config.json with `--hf-overrides`, and `files` are there if it has a pooler.
    """
    family = NATIVE_TYPES.get(str(config.get("model_type")))
    only_pools = family is not None and family.is_bidirectional
    is_converted = settings.convert in ("embed", "classify")
    if settings.runner == "generate":
        if is_converted:
            raise ConfigError(f"--convert {settings.convert} needs --runner pooling, or auto.")
        if only_pools:
            raise ConfigError(f"{name} only embeds, and cannot generate; leave --runner out.")
        return None
    has_pooler = files or only_pools or config.get("classifier_from_token")
    if not (has_pooler or is_converted or settings.runner == "pooling"):
        return None
    if not has_pooler and settings.convert == "none":
        raise ConfigError(f"{name} has no pooler of its own; use --convert embed.")
    if not family or settings.model_impl == "transformers":
        raise ConfigError(
            f"The model {name}, of type {config.get('model_type')}, cannot embed or score here, as "
            "only a native family does; use a type that foveal models lists as native, with "
            "--model-impl auto."
        )

    pooling = replace(family.pooling, uses_template=family.vision_adapter is not None)
    if files:
        pooling = files.read(pooling)
    if pooling.pooling_type == "mean" and not family.is_bidirectional:
        raise ConfigError(
            f"The model {name} is not supported, as it pools a causal decoder by the mean; use one "
            "that pools by the last token."
        )
    tokens = _find_score_tokens(name, config, pooling, family, settings)
    if tokens and not pooling.is_reranker:  # its template and prompts were made for another use
        pooling = replace(pooling, uses_template=False, default_prompt="")
    if pooling.is_reranker and not tokens:
        pooling = replace(family.pooling, uses_template=family.vision_adapter is not None)
    return replace(pooling, score_tokens=tokens)


def _find_score_tokens(
    name: str,
    config: dict[str, Any],
    pooling: PoolingConfig,
    family: FamilySpec,
    settings: Settings,
) -> tuple[int | str, ...]:
    """Returns the tokens whose logits make a score, or none if the model is to embed."""
    if settings.convert == "embed":
        return ()
    tokens = pooling.score_tokens
    match config.get("classifier_from_token"):
        case None:
            pass
        case [str(false), str(true)]:
            tokens = (true, false)
        case [str(true)]:
            tokens = (true,)
        case _:
            raise ConfigError('classifier_from_token must be two tokens, such as ["no", "yes"].')
    is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
    if not tokens and is_classifier:
        raise ConfigError(
            f"The model {name} is not supported, as it has a classification head; use a reranker "
            "that answers yes or no."
        )
    if not tokens and settings.convert == "classify":
        tokens = _YES_AND_NO
    if tokens and family.is_bidirectional:
        raise ConfigError(f"{name} only embeds, and scores by cosine; leave --convert out.")
    return tokens
