"""What each generic type needs beyond the shrinking rule.

transformers' default configs and processors often do not fit each other, or make large images.
"""


def text(**changes):
    return {"text_config": changes}


def vision(**changes):
    return {"vision_config": changes}


def square(side):
    return {"size": {"height": side, "width": side}}


SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
MROPE = {"config": text(rope_parameters=SECTIONS | {"partial_rotary_factor": 1.0})}
SLIDING = ["sliding_attention", "full_attention"]
# SAM's towers keep their 4,096 patches, because the number of tokens is fixed in the code.
SAM = {"global_attn_indexes": [], "window_size": 4, "num_hidden_layers": 1}
CLIP = {"size": {"shortest_edge": 56}, "crop_size": square(56)["size"]}
LLAVA = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
PIXTRAL = {"size": {"longest_edge": 140}}
SIXTEEN_TOKENS = {"images": square(64), "processor": {"num_image_tokens": 16}}
MINICPM = {
    "config": {
        **text(
            layer_types=["linear_attention", "full_attention"], **MROPE["config"]["text_config"]
        ),
        **vision(patch_size=14),
        "insert_layer_id": 0,
    },
    "images": {"scale_resolution": 112},
}
MUSE = {"config": {"out_hidden_size": 256}, "images": {"max_image_tokens": 32}}
OVIS_MARKERS = [f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")]

CHANGES = {
    "aria": {
        "config": {
            **vision(patch_size=70, image_size=980),
            "projector_patch_to_query_dict": {49: 4, 196: 8},
            "max_value_projector_patch_to_query_dict": 8,
        },
        "images": {"max_image_size": 490},
        "processor": {"size_conversion": {490: 4, 980: 8}},
    },
    "aya_vision": {
        "config": vision(image_size=56),
        "images": square(56),
        "processor": {"img_size": 56, "downsample_factor": 2},
        "ids": {"image_token_index": "<|IMG_PATCH|>"},
    },
    "cohere2_vision": {"config": vision(image_size=64), "images": square(64) | {"patch_size": 2}},
    "cohere_compass": {
        "config": text(
            layer_types=SLIDING, rope_parameters={SLIDING[0]: SECTIONS, SLIDING[1]: None}
        )
    },
    "cosmos3_edge": MROPE,
    "cosmos3_omni": MROPE | {"like": "qwen3_vl"},
    "deepseek_ocr2": {
        "config": {
            **text(mlp_layer_types=["dense", "sparse"], num_experts_per_tok=2),
            **vision(sam_config=SAM | {"downsample_channels": [32, 64]}),
        },
    },
    "deepseek_vl": SIXTEEN_TOKENS | {"config": vision(image_size=64)},
    "deepseek_vl_hybrid": {
        **SIXTEEN_TOKENS,
        "config": vision(image_size=64) | {"high_res_vision_config": {"image_size": 128}},
        "images": square(64) | {"high_res_size": square(128)["size"]},
    },
    "glm46v": MROPE,
    "glm4v_moe": MROPE,
    "glm_ocr": MROPE | {"like": "glm46v"},
    "glmga": MROPE | {"like": "glm46v"},
    "got_ocr2": {"config": vision(**SAM), "images": square(1024)},
    "granite_docling": {
        "config": vision(image_size=128),
        "images": square(128) | {"max_patches": 4},
        "processor": {"image_seq_len": 4},
    },
    "hunyuan_vl": {
        "config": text(head_dim=16, rope_parameters={"mrope_section": [2, 2, 2, 2]}),
        "image_text": "<image_start_token>{}<image_end_token>",
    },
    "janus": {
        **SIXTEEN_TOKENS,
        "config": {
            **vision(image_size=64),
            "vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 16},
        },
    },
    "kimi_k25": {"config": text(num_key_value_heads=4), "images": {"max_patches": 128}},
    "lfm2_vl": {
        "config": text(layer_types=["conv", "full_attention"]),
        "images": {"tile_size": 64, "min_image_tokens": 2, "max_image_tokens": 4, "max_tiles": 4},
    },
    "lighton_ocr": {"images": PIXTRAL},
    "llava_next_video": {
        "config": vision(image_size=56) | GRIDS,
        "images": CLIP | GRIDS,
        "processor": LLAVA,
    },
    "llava_onevision1_5": {"images": {"temporal_patch_size": 1}},
    "minicpm_ocr": MINICPM,
    "minicpmv4_6": MINICPM,
    "minicpmv4_7": MINICPM,
    "mistral3": {"images": PIXTRAL, "processor": {"spatial_merge_size": 2}},
    "muse_glimmer": MUSE,
    "muse_spark": {
        **MUSE,
        "config": {
            **MUSE["config"],
            "audio_config": {"patch_sizes": [2, 2], "hidden_sizes": [16, 16], "depths": [1, 1]},
        },
    },
    "nemotron_h_omni": {"images": {"min_num_patches": 16, "max_num_patches": 64}},
    "ovis2": {
        "config": vision(image_size=56),
        "images": square(56),
        "processor": {"image_seq_length": 16},
        "ids": {"image_token_id": "<IMG_ATOM>", "visual_indicator_token_ids": OVIS_MARKERS},
    },
    "paddleocr_vl": MROPE,
    "pixtral": {
        "model_type": "llava",
        "like": "pixtral",
        "config": {
            **vision(model_type="pixtral", head_dim=16),
            "vision_feature_layer": -1,
            "vision_feature_select_strategy": "full",
        },
        "images": PIXTRAL,
    },
    "qianfan_ocr": {
        "config": vision(image_size=[56, 56]),
        "images": square(56),
        "processor": {"image_seq_length": 4},
    },
    "step3p7": {
        "config": text(sliding_window=24, layer_types=SLIDING) | vision(image_size=112),
        "images": square(112) | {"patch_size": 56},
    },
    "video_llava": {"config": vision(image_size=56), "images": CLIP},
    "vipllava": {
        "config": vision(image_size=56) | {"vision_feature_layer": [-2, 0]},
        "images": CLIP,
        "processor": LLAVA,
    },
}
