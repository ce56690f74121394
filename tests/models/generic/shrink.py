"""Builds a tiny random checkpoint of any image-text type, from transformers' default config.

One rule shrinks every config, and the model's own processor is used with its defaults.
"""

import inspect
import re

import transformers as hf
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from tests import tiny, zoo

WIDTH, DEPTH, HEAD_DIM = 64, 2, 16
SIZES = {
    r"(\w+_)?hidden_size|embed_dim|projection_dim|image_token_embed_dim": WIDTH,
    r"(\w+_)?intermediate_size|mlp_dim|share_expert_dim": 96,
    r"num_hidden_layers|depth|resampler_depth": DEPTH,
    r"num_(sliding_)?attention_heads|num_heads|resampler_n_heads|linear_num_value_heads": 4,
    r"num_key_value_heads|linear_num_key_heads": 2,
    r"(\w+_)?head_dim|kv_lora_rank|q_lora_rank|output_channels": HEAD_DIM,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok|moe_k|moe_topk": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window": 24,
    r"max_position_embeddings": 16384,
}
LAYER_INDICES = r"global_attn_indexes|fullatt_block_indexes|deepstack_visual_indexes"


def shrink(config):
    """Returns a config's dict with small widths, two layers, and every kind of layer kept."""
    small, depth = {}, config.get("num_hidden_layers") or config.get("depth")
    for key, value in config.items():
        if isinstance(value, dict):
            value = shrink(value)
        elif isinstance(value, list | tuple) and re.fullmatch(LAYER_INDICES, key):
            value = [0]
        elif isinstance(value, list) and len(value) == depth and "layer" in key:
            value = [value[0], next((v for v in value if v != value[0]), value[0])]
        elif type(value) is int and value > 0:
            value = next((n for name, n in SIZES.items() if re.fullmatch(name, str(key))), value)
        small[key] = value
    return small


def merge(config, changes):
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(config.get(key), dict)
        config[key] = merge(config[key], value) if is_nested else value
    return config


def _fastest(backends):
    return backends.get("torchvision") or backends["pil"]


def fit_to(vision, kind):
    """Returns the options of a processor class that have to repeat the vision config's."""
    accepted = {*inspect.signature(kind).parameters, *dir(kind)}
    shared = {"merge_size": vision.get("spatial_merge_size")} | vision
    names = accepted & {"patch_size", "temporal_patch_size", "merge_size"}
    options = {name: shared[name] for name in names if type(shared.get(name)) is int}
    if (getattr(kind, "size", None) or {}).get("longest_edge", 0) > 10**5:  # it is an area
        options["size"] = {"shortest_edge": 64**2, "longest_edge": 160**2}
    return options


def make_processor(model_type, vision, images, options, image_text):
    """The tokenizer gets every token that the processor's source spells out or asks it for."""
    kind = getattr(hf, PROCESSOR_MAPPING_NAMES[model_type])
    source = inspect.getsource(inspect.getmodule(kind))
    names = set(re.findall(r"(?<![\"_])tokenizer\.(\w+_token)(?:_id)?\b", source))
    names -= set(re.findall(r'self\.(\w+_token) = "[^"]+"\n', source))
    named = {
        name: f"<{name}>" for name in sorted(names) if name[:3] not in ("bos", "eos", "unk", "pad")
    }
    spelled = re.findall(r"<[|/]?[a-zA-Z][\w|-]*>|\[IMG\w*\]", source)
    tokenizer = tiny.make_tokenizer(
        [*zoo.CHATML, "<pad>", *named.values(), *spelled],
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<pad>",
        extra_special_tokens=named,
    )
    parts = {"tokenizer": tokenizer}
    relative = (
        model_type if model_type in IMAGE_PROCESSOR_MAPPING_NAMES else kind.__module__.split(".")[2]
    )
    image_kind = getattr(hf, _fastest(IMAGE_PROCESSOR_MAPPING_NAMES[relative]))
    parts["image_processor"] = image_kind(**fit_to(vision, image_kind) | images)
    if "video_processor" in kind.get_attributes():
        name = (
            VIDEO_PROCESSOR_MAPPING_NAMES.get(model_type)
            or VIDEO_PROCESSOR_MAPPING_NAMES["qwen2_vl"]
        )
        parts["video_processor"] = getattr(hf, _fastest(name))()
    if "feature_extractor" in kind.get_attributes():
        parts["feature_extractor"] = hf.WhisperFeatureExtractor()
    processor = kind(**parts, **fit_to(vision, kind) | options)
    placeholder = getattr(processor, "image_placeholder_token", None) or processor.image_token
    processor.chat_template = zoo.template(image_text.format(placeholder))
    return processor


def give_token_ids(config, processor):
    """Takes each id in a config from the processor, or else uses one that no prompt has."""
    tokenizer = processor.tokenizer
    for key, value in config.items():
        name = str(key).replace("_token_index", "_token_id")
        if isinstance(value, dict):
            give_token_ids(value, processor)
        elif key == "vocab_size":
            config[key] = len(tokenizer) + 8
        elif name.endswith("_token_id"):
            token = getattr(processor, name[:-3], None) or getattr(tokenizer, name[:-3], None)
            known = getattr(processor, name, None) or (
                token and tokenizer.convert_tokens_to_ids(token)
            )
            config[key] = known or (value and len(tokenizer))


def build(
    folder,
    model_type,
    config=None,
    images=None,
    processor=None,
    ids=None,
    like=None,
    image_text="{}\n",
):
    """`config`, `images` and `processor` change the defaults, where those do not fit together."""
    default = hf.AutoConfig.for_model(model_type)
    stated = merge(shrink(default.to_dict()), config or {})
    vision = stated.get("vision_config", {})
    made = make_processor(like or model_type, vision, images or {}, processor or {}, image_text)
    give_token_ids(stated, made)
    stated |= {key: made.tokenizer.convert_tokens_to_ids(t) for key, t in (ids or {}).items()}
    model = hf.AutoModelForImageTextToText.from_config(type(default).from_dict(stated))
    return tiny.save(model, made, folder, made.tokenizer.eos_token_id)
