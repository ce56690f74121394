"""Everything that foveal uses of transformers and that transformers does not export.

Any minor release may change these names, so check this module before raising the version's cap.
Imports are local, since the server's process needs few of them and each one is slow.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

# Models and their weights


def takes_images(model_type: str) -> bool:
    """Says whether transformers has an image-text model of this type, without importing it."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def no_init_weights() -> AbstractContextManager[None]:
    """Makes new models leave their weights unwritten."""
    from transformers import initialization

    context: AbstractContextManager[None] = initialization.no_init_weights()
    return context


@contextmanager
def keep_in_float32(suffixes: set[str]) -> Iterator[None]:
    """Makes `from_pretrained` load the tensors with these names in float32."""
    base = transformers.PreTrainedModel
    previous = base._keep_in_fp32_modules_strict
    base._keep_in_fp32_modules_strict = suffixes
    try:
        yield
    finally:
        base._keep_in_fp32_modules_strict = previous


def make_key_renamer(
    model: "transformers.PreTrainedModel", state: Mapping[str, Tensor]
) -> Callable[[str], tuple[str, bool]]:
    """Returns a function that gives a stored tensor's name now, and whether it is rearranged."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    prefix = model.base_model_prefix

    def rename(name: str) -> tuple[str, bool]:
        new_name, converter = rename_source_key(name, renamings, converters, prefix, state)
        return new_name, bool(converter)

    return rename


# Attention and experts


def get_attention(module: nn.Module) -> str | None:
    """Returns the name of a module's attention function, if it has a config."""
    return getattr(getattr(module, "config", None), "_attn_implementation", None)


def set_attention(modules: Iterable[Any], name: str | None) -> None:
    """Names the attention function of these modules, and not of the configs nested in theirs."""
    for module in modules:
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation_internal = name


def use_eager_experts(config: transformers.PreTrainedConfig) -> None:
    config._experts_implementation = "eager"


def apply_gate(experts: Any, gates_and_ups: Tensor) -> Tensor:
    """Applies the gated activation of a module of experts."""
    activations: Tensor = experts._apply_gate(gates_and_ups)
    return activations


# Qwen's vision towers


def index_vision_grids(tower: Any, grids: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns what a tower would work out from its grids, as arguments of `get_image_features`.

    The first are the lengths that Python reads, and the second the indices of the patches.
    """
    from transformers import vision_utils

    merge_size = tower.spatial_merge_size
    lengths = {}
    indices = {"image_position_ids": vision_utils.get_vision_position_ids(grids, merge_size)}
    if hasattr(tower, "window_size"):
        windows = vision_utils.get_vision_window_index(
            grids, merge_size, tower.window_size, tower.patch_size
        )
        indices["image_window_index"], lengths["image_cu_window_seqlens"] = windows
    if hasattr(tower, "num_grid_per_side"):
        taps = vision_utils.get_vision_interpolation_indices_and_weights(
            grids,
            num_grid_per_side=tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=merge_size,
        )
        indices["image_interp_indices"], indices["image_interp_weights"] = taps
    return lengths, indices


# Recurrent layers' caches


def is_recurrent_layer(layer: object) -> bool:
    """Says whether a layer of transformers' cache has states, and no keys."""
    from transformers.cache_utils import LinearAttentionLayer

    return type(layer) is LinearAttentionLayer


def get_states(layer: Any) -> tuple[Tensor | None, Tensor | None]:
    """Returns a recurrent cache layer's convolution state and its recurrent state."""
    return layer.conv_states[0], layer.recurrent_states[0]


def make_recurrent_layer(states: Sequence[Tensor]) -> Any:
    """Returns a cache layer that has reached a convolution's state, and any recurrent one."""
    from transformers.cache_utils import LinearAttentionLayer

    layer = LinearAttentionLayer()
    layer.conv_states[0] = states[0]
    layer.conv_kernel_size[0] = states[0].shape[-1]
    layer.is_conv_states_initialized[0] = True
    layer.has_previous_state[0] = True
    if len(states) > 1:
        layer.recurrent_states[0] = states[1]
        layer.is_recurrent_states_initialized[0] = True
    return layer


# Image processors


def list_options(image_processor: Any) -> Collection[str]:
    """Returns the names of the keyword arguments that an image processor takes."""
    return list(image_processor.valid_kwargs.__annotations__)


def qwen_image_size(
    height: int, width: int, factor: int, min_pixels: int, max_pixels: int
) -> tuple[int, int]:
    """Returns the height and width that Qwen's processors resize an image to."""
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    size: tuple[int, int] = smart_resize(height, width, factor, min_pixels, max_pixels)
    return size


def glm_image_size(
    height: int, width: int, factor: int, min_pixels: int, max_pixels: int
) -> tuple[int, int]:
    """Returns the height and width that GLM-4.1V's processor resizes a single frame to."""
    from transformers.models.glm4v.image_processing_glm4v import smart_resize

    size: tuple[int, int] = smart_resize(1, height, width, 1, factor, min_pixels, max_pixels)
    return size


def gemma4_image_size(
    height: int, width: int, patch_size: int, max_patches: int, pooling_size: int
) -> tuple[int, int]:
    """Returns the height and width that Gemma 4's processor resizes an image to."""
    from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

    size: tuple[int, int] = get_aspect_ratio_preserving_size(
        height, width, patch_size, max_patches, pooling_size
    )
    return size


# Video processors


class VideoTexts(NamedTuple):
    """What a processor writes around a video's frames, as format strings."""

    intro: str
    timestamp: str
    outro: str


def get_smolvlm_video_texts() -> VideoTexts:
    from transformers.models.smolvlm import video_processing_smolvlm as module

    return VideoTexts(
        intro=module.DEFAULT_VIDEO_INTRO,
        timestamp=module.FRAME_TIMESTAMP_MESSAGE,
        outro=module.DEFAULT_MEDIA_OUTTRO,
    )


def make_video_metadata(num_frames: int, fps: float) -> object:
    from transformers.video_utils import VideoMetadata

    return VideoMetadata(num_frames, fps=fps, duration=num_frames / fps)


# Tokenizers and templates


def get_byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each letter of a byte-level vocabulary stands for."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}


def render_chat(template: str, messages: Sequence[object], variables: Mapping[str, object]) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered, _ = render_jinja_template([messages], chat_template=template, **variables)
    return str(rendered[0])


def get_janus_system_prompt() -> str:
    from transformers.models.janus.processing_janus import DEFAULT_SYSTEM_PROMPT

    return str(DEFAULT_SYSTEM_PROMPT)


def get_response_template(model_type: str) -> Mapping[str, Any] | None:
    """Returns the response template that transformers' own server has for a model type."""
    from transformers.cli.serving import utils

    template: Mapping[str, Any] | None
    template = utils.get_response_template(None, SimpleNamespace(model_type=model_type))
    return template


def parse_response(text: str, template: Mapping[str, Any]) -> Any:
    from transformers.utils import chat_parsing

    return chat_parsing.parse_response(text, template, prefix="")


def match_response_opening(field: Mapping[str, Any], text: str) -> "re.Match[str] | None":
    """Matches the delimiter that opens a response template's field, in transformers' syntax."""
    import regex

    delimiters = field.get("open") or ()
    literals = [delimiters] if isinstance(delimiters, str) else delimiters
    pattern = field.get("open_pattern") or "|".join(map(regex.escape, literals))
    match: re.Match[str] | None = regex.search(pattern, text, regex.DOTALL)
    return match


def make_response_parser(template: Mapping[str, Any]) -> Any:
    from transformers.utils.chat_parsing import ResponseParser

    return ResponseParser(template, prefix="")
