"""Reads the config of a Gemma 4 assistant, and checks that it fits the model that it drafts for."""

from dataclasses import replace

from foveal.config.checkpoint import Checkpoint
from foveal.config.model import ModelConfig
from foveal.config.pretrained import load_hf_config
from foveal.config.quantization import read_quantization
from foveal.errors import ConfigError


def read_assistant_config(checkpoint: Checkpoint) -> ModelConfig:
    """Returns the sizes of a checkpoint's assistant. Raises ConfigError if it does not fit."""
    assistant = checkpoint.assistant
    assert assistant
    read_quantization(assistant)
    hf_config = load_hf_config(assistant)
    config = ModelConfig.from_hf_config(hf_config)
    target_config = load_hf_config(checkpoint)
    difference = "it is for Gemma 4"
    if target_config.get_text_config().model_type.startswith("gemma4"):
        target = ModelConfig.from_hf_config(target_config)
        difference = _find_difference(config, hf_config.backbone_hidden_size, target)
    if difference:
        raise ConfigError(
            f"The assistant {assistant.name} cannot draft for {checkpoint.name}, as {difference}; "
            "leave --speculative-config out for that model, or name its own assistant. With "
            "several models, give each its own in the server's config file."
        )
    # It has no keys of its own, so their sizes are the target's.
    return replace(config, num_kv_heads=target.num_kv_heads, full_attention=target.full_attention)


def _find_difference(config: ModelConfig, backbone_hidden_size: int, target: ModelConfig) -> str:
    if backbone_hidden_size != target.hidden_size:
        return f"it takes a hidden size of {backbone_hidden_size}, not {target.hidden_size}"
    if config.vocab_size != target.vocab_size:
        return f"it has {config.vocab_size} tokens, not {target.vocab_size}"
    for layer_type in config.layer_types:
        queries = config.for_layer(layer_type)
        keys = target.for_layer(layer_type)
        fits = queries.head_dim == keys.head_dim and queries.num_heads % keys.num_kv_heads == 0
        if not fits or layer_type not in target.layer_types:
            return f"its heads of {layer_type} do not fit that model's keys"
    return ""
