"""What the server and the engine both read of a model that the generic backend runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image
from transformers import BatchFeature, PreTrainedConfig, ProcessorMixin

from foveal.config.model import TokenLimits, UnsupportedError, read_max_positions
from foveal.errors import FovealError, brief, is_out_of_memory

_LAYER_TYPES = ("full_attention", "sliding_attention", "mlp", "moe", "linear_attention", "conv")
# The types whose prompts attend both ways, though no field of their config says so.
_SEE_LATER_TOKENS = ("gemma3", "paligemma")
# The config fields that name an image's markers, where the vision encoder embeds those as well.
_EMBEDDED_MARKERS = {
    "ovis2": ("visual_indicator_token_ids",),
    "ovis2_5": ("image_start_token_id", "image_end_token_id"),
}


def read_token_limits(hf_config: PreTrainedConfig) -> TokenLimits:
    """Returns a config's vocabulary and context. Raises UnsupportedError for what is never run."""
    config = hf_config.get_text_config()
    if hf_config.is_encoder_decoder or config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder, which needs cross-attention")
    cross_attention = ("cross_attention_layers", "cross_layer_interval")
    if any(getattr(config, name, None) for name in cross_attention):
        raise UnsupportedError("it has cross-attention layers")
    if hf_config.model_type in _SEE_LATER_TOKENS or getattr(
        config, "use_bidirectional_attention", None
    ):
        raise UnsupportedError("some of its prompt's tokens attend to later ones")
    for layer_type in getattr(config, "layer_types", None) or ():
        if layer_type not in _LAYER_TYPES:
            raise UnsupportedError(f"it has layers of type {layer_type}")
    rope = getattr(config, "rope_parameters", None) or {}
    # longrope's angles change with a sequence's length, so no prefix could be cached.
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    if any(parameters.get("rope_type") == "longrope" for parameters in [rope, *by_layer_type]):
        raise UnsupportedError("its RoPE is of type longrope")
    with refusing("its config does not state a decoder's sizes"):
        if not (config.hidden_size and config.num_attention_heads):
            raise ValueError("it has no attention heads")
        return TokenLimits(config.vocab_size, read_max_positions(config))


def read_image_token_ids(hf_config: PreTrainedConfig) -> list[int]:
    """Returns the tokens whose embeddings come from the vision encoder."""
    if not isinstance(getattr(hf_config, "image_token_id", None), int):
        raise UnsupportedError("its config names no placeholder token for images")
    names = ("image_token_id", *_EMBEDDED_MARKERS.get(hf_config.model_type, ()))
    return [int(i) for name in names for i in np.atleast_1d(getattr(hf_config, name))]


def run_processor(
    processor: ProcessorMixin, text: str, images: Sequence[Image.Image], **options: Any
) -> BatchFeature:
    """Returns the inputs that transformers' processor makes for one prompt, as tensors."""
    if "mm_token_type_ids" in processor.model_input_names:
        options["return_mm_token_type_ids"] = True
    return processor(
        text=[text], images=list(images), padding=False, **options, return_tensors="pt"
    )


def find_image_text(processor: ProcessorMixin) -> str:
    """Returns the least text that the processor takes for one image, with {} as its placeholder."""
    try:
        run_processor(processor, find_placeholder(processor), [Image.new("RGB", (64, 64))])
    except ValueError:
        if not hasattr(processor, "image_start_token"):
            raise
        return f"{processor.image_start_token}{{}}{processor.image_end_token}"
    return "{}"


def find_placeholder(processor: ProcessorMixin) -> str:
    """Returns the token that a processor expands for each image."""
    if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
        raise UnsupportedError("its processor has no placeholder token for images")
    return str(getattr(processor, "image_placeholder_token", processor.image_token))


@contextmanager
def refusing(reason: str) -> Iterator[None]:
    """Turns a failure in transformers' code, which may raise anything, into a refusal."""
    try:
        yield
    except (UnsupportedError, FovealError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UnsupportedError(f"{reason} ({brief(error)})") from error
