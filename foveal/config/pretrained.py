"""Loads a checkpoint's config, tokenizer and processors through transformers."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from foveal.config.adapter import MERGE_IT_YOURSELF, Adapter
from foveal.config.checkpoint import Checkpoint
from foveal.config.files import read_json, refuse_lfs_pointer
from foveal.config.hf_overrides import with_overrides
from foveal.config.image_limits import with_limits
from foveal.errors import ConfigError, brief

# The entries of config.json that a trainer rewrites, and that do not count as another model.
_BOOKKEEPING = re.compile(
    r"_.*|architectures|dtype|use_cache|transformers_version|(bos|eos|pad)_token_id|.*dropout.*"
    r"|vocab_size"
)


def silence_libraries() -> None:
    """Turns off warnings and progress bars. foveal checks for their causes and raises instead."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def load_hf_config(checkpoint: Checkpoint) -> transformers.PreTrainedConfig:
    """Returns the model's config. An adapter may resize the vocabulary, and change no more."""
    config = _load_config(checkpoint.folder, checkpoint.name)
    adapter = checkpoint.adapter
    if adapter:
        check_adapter_config(adapter, checkpoint)
    vocab_size = adapter.vocab_size() if adapter else None
    if vocab_size:
        config.get_text_config().vocab_size = vocab_size
    if checkpoint.hf_overrides:
        config = with_overrides(config, checkpoint.hf_overrides)
    _check_rope(config, checkpoint.name)
    return config


def check_adapter_config(adapter: Adapter, base: Checkpoint) -> None:
    """Refuses an adapter whose own config.json, if it has one, is that of another model."""
    if not (adapter.folder / "config.json").is_file():
        return
    base_config = _load_config(base.folder, base.name)
    adapter_config = _load_config(adapter.folder, adapter.name)
    changed = next(_differences(base_config.to_dict(), adapter_config.to_dict()), None)
    if changed:
        raise ConfigError(
            f"config.json of the adapter {adapter.name} changes {changed} of its base model "
            f"{base.name}; {MERGE_IT_YOURSELF}."
        )


def _check_rope(config: transformers.PreTrainedConfig, name: str) -> None:
    """Refuses the RoPE parameters that transformers only warns about."""
    rope_types = transformers.ROPE_INIT_FUNCTIONS
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in by_layer_type or [rope]:
        rope_type = parameters.get("rope_type", "default")
        factor = parameters.get("factor") or 1
        if rope_type == "default":
            continue
        if rope_type not in rope_types:
            fault = f"the rope_type {rope_type}; use one of {', '.join(rope_types)}"
        elif not isinstance(factor, int | float) or factor < 1:
            fault = f"a RoPE factor of {factor!r}; use a number of 1 or more"
        else:
            continue
        raise ConfigError(f"The config of {name}, with any --hf-overrides, has {fault}.")


def _load_config(folder: Path, name: str) -> transformers.PreTrainedConfig:
    entries = read_json(folder / "config.json", name)
    try:
        if _is_lighton_ocr(entries):
            config = transformers.LightOnOcrConfig.from_dict(
                entries | {"model_type": "lighton_ocr"}
            )
        else:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # Older checkpoints state the decoder at the top level. For some types, such as GLM-4.1V,
        # transformers would use its default decoder instead, without a word.
        is_flat = "num_hidden_layers" in entries and "text_config" not in entries
        if is_flat and "text_config" in config.sub_configs:
            outer = ("architectures", "model_type", "quantization_config", *config.sub_configs)
            text = {key: value for key, value in entries.items() if key not in outer}
            top = {key: value for key, value in entries.items() if not key.startswith("rope_")}
            config = type(config).from_dict(top | {"text_config": text})
    except Exception as error:
        raise ConfigError(f"config.json of {name} is not valid ({brief(error)}).") from error
    for level in (config, config.get_text_config()):  # foveal reads quantised weights itself
        vars(level).pop("quantization_config", None)
    return config


def _is_lighton_ocr(config: dict[str, Any]) -> bool:
    """Says whether a config.json is LightOnOCR's, whose files name Mistral 3's type and processor.

    Its weights have other names than Mistral 3's, and its images have no tokens between their rows.
    """
    return config.get("architectures") == ["LightOnOCRForConditionalGeneration"]


def _differences(first: dict[str, Any], second: dict[str, Any]) -> Iterator[str]:
    """Yields the entries that both configs have, with values that make different models."""
    for key, value in first.items():
        other = second.get(key, value)
        if isinstance(value, dict) and isinstance(other, dict):
            yield from (f"{key}.{inner}" for inner in _differences(value, other))
        elif value != other and not _BOOKKEEPING.fullmatch(str(key)):
            yield key


def load_pretrained(checkpoint: Checkpoint, auto_class: Any, what: str) -> Any:
    """Calls `auto_class.from_pretrained`. `what` names the result in an error."""
    name = checkpoint.adapter.name if checkpoint.adapter else checkpoint.name
    with checkpoint.pretrained_folder() as folder:
        has_tokenizer = auto_class in (transformers.AutoTokenizer, transformers.AutoProcessor)
        is_processor = auto_class is transformers.AutoProcessor
        if is_processor and _is_lighton_ocr(checkpoint.read_json("config.json")):
            auto_class = transformers.LightOnOcrProcessor
        try:
            options = _tokenizer_options(folder, name) if has_tokenizer else {}
            loaded = auto_class.from_pretrained(folder, trust_remote_code=False, **options)
        except Exception as error:
            for path in folder.glob("tokenizer*"):
                refuse_lfs_pointer(path, name)
            raise ConfigError(
                f"The {what} of {name} cannot be loaded ({brief(error)}); check that the "
                "checkpoint is complete."
            ) from error
    if checkpoint.image_limits and hasattr(loaded, "image_processor"):
        loaded.image_processor, _ = with_limits(loaded.image_processor, checkpoint.image_limits)
    elif checkpoint.image_limits and isinstance(loaded, transformers.ImageProcessingMixin):
        loaded, _ = with_limits(loaded, checkpoint.image_limits)
    tokenizer = getattr(loaded, "tokenizer", loaded)
    if isinstance(tokenizer, transformers.PreTrainedTokenizerBase) and not _keeps_text(tokenizer):
        raise ConfigError(
            f"The tokenizer of {name} has no vocabulary, so a prompt's text would be lost; add "
            "tokenizer.json and tokenizer_config.json from the original model."
        )
    return loaded


def find_score_token_ids(checkpoint: Checkpoint, vocab_size: int) -> tuple[int, ...]:
    """Returns the tokens whose logits make a reranker's score. Other models have none."""
    tokens = checkpoint.pooling.score_tokens if checkpoint.pooling else ()
    vocabulary = {}
    if any(isinstance(token, str) for token in tokens):
        vocabulary = load_pretrained(checkpoint, transformers.AutoTokenizer, "tokenizer").vocab
    token_ids = []
    for token in tokens:
        token_id = vocabulary.get(token, -1) if isinstance(token, str) else token
        if not 0 <= token_id < vocab_size:
            raise ConfigError(
                f"{checkpoint.name} has no token {token!r} to score by; name two that it has, as "
                """in --hf-overrides '{"classifier_from_token": ["no", "yes"]}'."""
            )
        token_ids.append(token_id)
    return tuple(token_ids)


def _tokenizer_options(folder: Path, name: str) -> dict[str, bool]:
    """Asks transformers to correct the pattern that splits text, if the vocabulary is Mistral's.

    Older conversions have a wrong one. transformers goes by the model's type, and would also give
    Mistral's pattern to a model of that type with another vocabulary, such as LightOnOCR.
    """
    added = read_json(folder / "tokenizer_config.json", name).get("added_tokens_decoder", {})
    is_mistrals = any(token.get("content") == "[INST]" for token in added.values())
    # Either value also keeps transformers from using mistral-common, where that is installed.
    return {"fix_mistral_regex": is_mistrals}


def _keeps_text(tokenizer: transformers.PreTrainedTokenizerBase) -> bool:
    """Says whether any letters survive. Given no files, transformers makes an empty tokenizer."""
    ids = tokenizer.encode("a picture of the sea", add_special_tokens=False)
    return any(map(str.isalpha, tokenizer.decode(ids, skip_special_tokens=True)))
