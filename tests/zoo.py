"""A tiny random checkpoint of every model type. Tiles are 32 pixels wide, and windows 24 tokens."""

from functools import partial

import transformers as hf

from tests import tiny
from tests.tiny import make_tokenizer, text_config

CHATML = ["<|im_start|>", "<|im_end|>"]
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
SQUARE = {"height": 32, "width": 32}
PINPOINTS = [[32 * rows, 32 * columns] for rows in (1, 2, 3) for columns in (1, 2, 3)]
SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = SLIDING | {
    "query_pre_attn_scalar": 11,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
TEXT_OPTIONS = {
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 100.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "mistral": {"sliding_window": 24},
    "qwen2": SLIDING | {"use_sliding_window": True},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "glm": {},
    "glm4": {},
    "gemma3_text": GEMMA,
}


def template(image, start="<|im_start|>", end="<|im_end|>", first="", video=""):
    shown = f"{image!r} if p.type == 'image' else {video!r} if p.type == 'video' else p.text"
    parts = f"{{% for p in m.content %}}{{{{ {shown} }}}}"
    turn = f"{start}{{{{ m.role }}}}\n{parts}{{% endfor %}}{end}\n"
    return f"{first}{{% for m in messages %}}{turn}{{% endfor %}}{start}assistant\n"


def build(folder, model_type, processor, text, **config):
    tokenizer = getattr(processor, "tokenizer", processor)
    text = text_config(len(tokenizer), bos_token_id=None, eos_token_id=None, **text)
    if "vision_config" in config:
        config = hf.AutoConfig.for_model(model_type, text_config=text, **config)
        model = hf.AutoModelForImageTextToText.from_config(config)
    else:
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(model_type, **text))
    return tiny.save(model, processor, folder, tokenizer.eos_token_id)


def text_only(folder, model_type):
    tokenizer = make_tokenizer(CHATML, eos_token="<|im_end|>", chat_template=template(""))
    return build(folder, model_type, tokenizer, TEXT_OPTIONS[model_type])


def llava(folder, model_type):
    """As in the real ones, the tokenizer is SentencePiece's kind and supplies the BOS."""
    tokenizer = make_tokenizer(
        ["<s>", "</s>", "<image>"], like_sentencepiece=True, bos_token="<s>", eos_token="</s>"
    )
    sizes = {"size": {"shortest_edge": 32}, "crop_size": SQUARE}
    grids = {"image_grid_pinpoints": PINPOINTS} if model_type == "llava_next" else {}
    images = hf.LlavaNextImageProcessor if grids else hf.CLIPImageProcessor
    processor = (hf.LlavaNextProcessor if grids else hf.LlavaProcessor)(
        images(**sizes, **grids),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>\n", "", " "),
    )
    text = {"model_type": "mistral", "sliding_window": None} if grids else {"model_type": "llama"}
    return build(
        *(folder, model_type, processor, text),
        vision_config=ENCODER | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        **grids,
    )


def onevision(folder, model_type):
    """A grid of over four tiles is scaled down, as a real one of over nine is."""
    tokenizer = make_tokenizer([*CHATML, "<image>", "<video>"], eos_token="<|im_end|>")
    shared = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_4"}
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=PINPOINTS),
        tokenizer,
        hf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        chat_template=template("<image>\n"),
        **shared,
    )
    return build(
        *(folder, model_type, processor, {"model_type": "qwen2"}),
        vision_config=ENCODER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=PINPOINTS,
        **shared,
    )


def internvl(folder, model_type):
    names = ("start_image_token", "end_image_token", "context_image_token", "video_token")
    markers = ["<img>", "</img>", "<IMG_CONTEXT>", "<video>"]
    named = dict(zip(names, markers, strict=True))
    tokenizer = make_tokenizer(CHATML + markers, eos_token="<|im_end|>", extra_special_tokens=named)
    processor = hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=6),
        tokenizer,
        hf.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=template("<IMG_CONTEXT>\n"),
    )
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    return build(
        *(folder, model_type, processor, {"model_type": "qwen2", "rope_parameters": rope}),
        vision_config=ENCODER | {"use_qk_norm": True},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )


def gemma3(folder, model_type):
    markers = ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]
    tokenizer = make_tokenizer(
        ["<bos>", "<start_of_turn>", "<end_of_turn>", *markers],
        like_sentencepiece=True,
        bos_token="<bos>",
        eos_token="<end_of_turn>",
        extra_special_tokens=dict(
            zip(("boi_token", "eoi_token", "image_token"), markers, strict=True)
        ),
    )
    processor = hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size=SQUARE),
        tokenizer,
        template("<start_of_image>", "<start_of_turn>", "<end_of_turn>", "<bos>"),
        image_seq_length=16,
    )
    return build(
        *(folder, model_type, processor, GEMMA),
        vision_config=ENCODER | {"patch_size": 4, "vision_use_head": False},
        image_token_index=tokenizer.image_token_id,
        mm_tokens_per_image=16,
    )


def qwen_vl(folder, model_type):
    markers = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer = make_tokenizer(CHATML + markers, eos_token="<|im_end|>")
    name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(model_type, "Qwen3VL")
    processor = getattr(hf, f"{name}Processor")(
        hf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 256, "longest_edge": 3200}),
        tokenizer,
        hf.Qwen3VLVideoProcessor(patch_size=4, size={"shortest_edge": 256, "longest_edge": 9000})
        if name == "Qwen3VL"
        else hf.Qwen2VLVideoProcessor(
            patch_size=4, size={"shortest_edge": 256, "longest_edge": 1600}
        ),
        chat_template=template(
            "".join(markers[:3]), video="<|vision_start|><|video_pad|><|vision_end|>"
        ),
    )
    tower = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 96}
    tower = {
        "qwen2_vl": {"embed_dim": 32, "hidden_size": 96},
        "qwen2_5_vl": tower | {"window_size": 16, "fullatt_block_indexes": [1]},
        "qwen3_vl": tower | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        "qwen3_5": tower | {"num_position_embeddings": 16},
    }[model_type.removesuffix("_moe")]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {"num_hidden_layers": 3, "rope_parameters": rope}
    if model_type.endswith("moe"):
        text |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
        shared = {"shared_expert_intermediate_size": 32}
        text |= shared if model_type == "qwen3_5_moe" else {"mlp_only_layers": [1]}
    if model_type.startswith("qwen3_5"):
        rope |= {"partial_rotary_factor": 0.5}
        text |= {
            "head_dim": 32,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "linear_num_key_heads": 4,
            "linear_num_value_heads": 8,
            "linear_key_head_dim": 24,
            "linear_value_head_dim": 16,
        }
    ids = tokenizer.convert_tokens_to_ids(markers)
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    return build(
        *(folder, model_type, processor, text),
        vision_config=tower | {"depth": 3, "num_heads": 2, "patch_size": 4},
        **dict(zip(names, ids, strict=True)),
    )


def glm4v(folder, model_type):
    markers = ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"]
    markers += [marker.replace("image", "video") for marker in markers]
    tokenizer = make_tokenizer(CHATML + markers, eos_token="<|im_end|>")
    processor = hf.Glm4vProcessor(
        hf.Glm4vImageProcessor(patch_size=4, size={"shortest_edge": 512, "longest_edge": 6400}),
        tokenizer,
        hf.Glm4vVideoProcessor(),
        chat_template=template("".join(markers[:3])),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    names = [
        f"{kind}{part}_token_id" for kind in ("image", "video") for part in ("_start", "", "_end")
    ]
    tower = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 96, "image_size": 16}
    return build(
        *(folder, model_type, processor),
        {"head_dim": 16, "rope_parameters": rope | {"mrope_section": [1, 2, 1]}},
        vision_config=tower | {"depth": 2, "num_heads": 2, "patch_size": 4},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(markers), strict=True)),
    )


GEMMA4 = {  # the text's options and the tower's, as in the 26B-A4B, the E2B and the 12B
    "gemma4": (
        {
            "hidden_size_per_layer_input": 0,
            "use_bidirectional_attention": "vision",
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 48,
        },
        {"standardize": True},
    ),
    "gemma4-small": (
        {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        {"use_clipped_linears": True},
    ),
    "gemma4_unified": ({"attention_k_eq_v": True, "num_global_key_value_heads": 1}, {}),
}


def gemma4(folder, model_type):
    named = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
    named |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
    tokenizer = make_tokenizer(
        ["<bos>", "<pad>", "<|turn>", "<turn|>", "<|video|>", *named.values()],
        like_sentencepiece=True,
        bos_token="<bos>",
        eos_token="<turn|>",
        pad_token="<pad>",
        extra_special_tokens=named,
    )
    is_unified = model_type == "gemma4_unified"
    prefix = "Gemma4Unified" if is_unified else "Gemma4"
    patches = {"patch_size": 4, "pooling_kernel_size": 2}
    processor = getattr(hf, f"{prefix}Processor")(
        getattr(hf, f"{prefix}AudioFeatureExtractor")(),
        getattr(hf, f"{prefix}ImageProcessor")(**patches, max_soft_tokens=70),
        tokenizer,
        getattr(hf, f"{prefix}VideoProcessor")(),
        chat_template=template("<|image|>", "<|turn>", "<turn|>", "<bos>"),
    )
    text, tower = GEMMA4[model_type]
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    text = (
        text
        | sizes
        | {
            "sliding_window": 24,
            "layer_types": SLIDING["layer_types"] * 2,
            "global_head_dim": 32,
            "final_logit_softcapping": 5.0,
            "vocab_size_per_layer_input": len(tokenizer),
            "pad_token_id": tokenizer.pad_token_id,
        }
    )
    encoder = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    encoder |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 160}
    audio = None
    if is_unified:
        audio = {"audio_embed_dim": 8}
        encoder = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 80}
    return build(
        *(folder, model_type.partition("-")[0], processor, text),
        vision_config=encoder | tower | patches,
        audio_config=audio,
        image_token_id=tokenizer.image_token_id,
    )


VISION = {
    **dict.fromkeys(["idefics3", "smolvlm"], tiny.idefics3),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"], qwen_vl),
    **dict.fromkeys(["llava", "llava_next"], llava),
    "llava_onevision": onevision,
    "internvl": internvl,
    **dict.fromkeys(["qwen3_vl_moe", "qwen3_5_moe"], qwen_vl),
    "gemma3": gemma3,
    **dict.fromkeys(GEMMA4, gemma4),
    "glm4v": glm4v,
}
BUILDERS = {
    name: partial(builder, model_type=name)
    for name, builder in (VISION | dict.fromkeys(TEXT_OPTIONS, text_only)).items()
}
