"""The registry of model families: a row for each one that foveal's own decoder runs.

A row names its classes and does not import them. The server then loads no model code, and this
module needs no torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from foveal.config.pooling import PoolingConfig


class NormNames(NamedTuple):
    """transformers' names for the norms of a decoder layer."""

    pre_attention: str = "input_layernorm"
    post_attention: str | None = None
    pre_mlp: str = "post_attention_layernorm"
    post_mlp: str | None = None


@dataclass(frozen=True)
class Architecture:
    """The ways in which a decoder differs from Llama's."""

    norms: NormNames = field(default_factory=NormNames)
    norm_offset: float = 0  # added to each stored norm weight
    use_qk_norm: bool = False  # queries and keys are normalised before RoPE
    use_v_norm: bool = False  # and so are the values, without a weight
    attn_output_gate: bool = False  # the second half of each head of q_proj gates the output
    is_neox_style: bool = True  # RoPE pairs the two halves of a head, not adjacent dimensions
    interleaves_rope_table: bool = False  # transformers' table repeats each angle, not each half
    rope_per_layer_type: bool = False  # sliding and full layers have different frequencies
    scale_embeddings: bool = False  # by the square root of the hidden size
    scales_layer_outputs: bool = False  # each layer multiplies the residual by a stored number
    full_layers_are_causal: bool = False  # even within an image that is bidirectional
    is_bidirectional: bool = False  # every token attends both ways, so the model only embeds
    overflows_float16: bool = False
    options: tuple[str, ...] = ()  # config fields that it supports, and other decoders do not


@dataclass(frozen=True, kw_only=True)
class FamilySpec:
    """One row of the registry. A family without a `vision_adapter` takes only text."""

    title: str
    model_types: tuple[str, ...]
    template: str  # the bundled chat template, for a checkpoint without one
    processor: str = "base:Family"  # a module of `foveal.processors`, and a class in it
    vision_adapter: str | None = None  # a class in `foveal.models.vision.adapters`
    video_layout: str = "FrameLayout"  # a class in `foveal.processors.video`
    # The decoders that this family brings, by their own model_type. Any family may use them.
    decoders: Mapping[str, Architecture] = field(default_factory=dict)
    # How it pools, where a checkpoint's sentence-transformers files do not say.
    pooling: PoolingConfig = field(default_factory=PoolingConfig)
    reranker_template: str | None = None  # a bundled one, for a checkpoint without its own
    turn_end: str | None = None  # a token that ends an answer, though its checkpoints do not say so
    examples: tuple[str, ...] = ()  # a name on the hub for each type

    @property
    def is_bidirectional(self) -> bool:
        return any(architecture.is_bidirectional for architecture in self.decoders.values())


_LLAMA = Architecture()
_QWEN3 = Architecture(use_qk_norm=True)
_QWEN3_5 = Architecture(norm_offset=1, use_qk_norm=True, attn_output_gate=True)
_GLM4 = Architecture(
    norms=NormNames(post_attention="post_self_attn_layernorm", post_mlp="post_mlp_layernorm"),
    is_neox_style=False,
    overflows_float16=True,
)
_GEMMA = Architecture(
    norms=NormNames(
        post_attention="post_attention_layernorm",
        pre_mlp="pre_feedforward_layernorm",
        post_mlp="post_feedforward_layernorm",
    ),
    use_qk_norm=True,
    rope_per_layer_type=True,
    scale_embeddings=True,
)
_GEMMA4 = replace(
    _GEMMA,
    use_v_norm=True,
    scales_layer_outputs=True,
    full_layers_are_causal=True,
    options=("final_logit_softcapping", "use_bidirectional_attention"),
)
_EMBEDDING_GEMMA2 = replace(
    _GEMMA,
    use_v_norm=True,
    scales_layer_outputs=True,
    is_bidirectional=True,
    overflows_float16=True,
)

FAMILIES = (
    FamilySpec(
        title="SmolVLM, Idefics3",
        model_types=("idefics3",),
        examples=("HuggingFaceTB/SmolVLM-256M-Instruct",),
        template="idefics3",
        processor="idefics3:Idefics3",
        vision_adapter="Idefics3",
    ),
    FamilySpec(
        title="SmolVLM2",
        model_types=("smolvlm",),
        examples=("HuggingFaceTB/SmolVLM2-500M-Video-Instruct",),
        template="idefics3",
        processor="idefics3:Idefics3",
        vision_adapter="Idefics3",
        video_layout="SmolVlmVideo",
    ),
    FamilySpec(
        title="Qwen2-VL",
        model_types=("qwen2_vl",),
        examples=("Qwen/Qwen2-VL-2B-Instruct",),
        template="chatml",
        processor="qwen_vl:QwenVL",
        vision_adapter="QwenVL",
        video_layout="QwenVideo",
        decoders={"qwen2_vl_text": _LLAMA},
    ),
    FamilySpec(
        title="Qwen2.5-VL",
        model_types=("qwen2_5_vl",),
        examples=("Qwen/Qwen2.5-VL-3B-Instruct",),
        template="chatml",
        processor="qwen_vl:QwenVL",
        vision_adapter="Qwen25VL",
        video_layout="QwenVideo",
        decoders={"qwen2_5_vl_text": _LLAMA},
    ),
    FamilySpec(
        title="Qwen3-VL",
        model_types=("qwen3_vl", "qwen3_vl_moe"),
        examples=("Qwen/Qwen3-VL-4B-Instruct", "Qwen/Qwen3-VL-30B-A3B-Instruct"),
        template="chatml",
        processor="qwen_vl:QwenVL",
        vision_adapter="QwenVL",
        video_layout="StampedQwenVideo",
        decoders={"qwen3_vl_text": _QWEN3, "qwen3_vl_moe_text": _QWEN3},
        pooling=PoolingConfig(  # as in Qwen3-VL-Embedding's own script
            default_prompt="Represent the user's input.",
            image_limits={"min_pixels": 4 * 32**2, "max_pixels": 1800 * 32**2},
        ),
        reranker_template="qwen3_vl_reranker",
    ),
    FamilySpec(
        title="Qwen3.5",
        model_types=("qwen3_5", "qwen3_5_moe"),
        examples=("Qwen/Qwen3.5-0.8B", "Qwen/Qwen3.5-35B-A3B"),
        template="chatml",
        processor="qwen_vl:QwenVL",
        vision_adapter="QwenVL",
        video_layout="StampedQwenVideo",
        decoders={"qwen3_5_text": _QWEN3_5, "qwen3_5_moe_text": _QWEN3_5},
    ),
    FamilySpec(
        title="Gemma 3",
        model_types=("gemma3",),
        examples=("google/gemma-3-4b-it",),
        template="gemma3",
        processor="gemma3:Gemma3",
        vision_adapter="Gemma3",
    ),
    FamilySpec(
        title="Gemma 4",
        model_types=("gemma4",),
        examples=("google/gemma-4-E2B-it",),
        template="gemma4",
        processor="gemma4:Gemma4",
        vision_adapter="Gemma4",
        decoders={"gemma4_text": _GEMMA4},
    ),
    FamilySpec(
        title="Gemma 4 (12B)",
        model_types=("gemma4_unified",),
        examples=("google/gemma-4-12B-it",),
        template="gemma4",
        processor="gemma4:Gemma4Unified",
        vision_adapter="Gemma4Unified",
        decoders={"gemma4_unified_text": _GEMMA4},
    ),
    FamilySpec(
        title="EmbeddingGemma 2",
        model_types=("embedding_gemma2",),
        examples=("google/embeddinggemma-2",),
        template="plain",
        processor="gemma4:Gemma4",
        vision_adapter="Gemma4",
        video_layout="EmbeddingGemmaVideo",
        decoders={"embedding_gemma2_text": _EMBEDDING_GEMMA2},
        # Its model card has the context and the rule for prompts, and its files have neither.
        pooling=PoolingConfig(pooling_type="mean", max_seq_length=8192, prompts_need_text=True),
    ),
    FamilySpec(
        title="GLM-4.1V",
        model_types=("glm4v",),
        examples=("zai-org/GLM-4.1V-9B-Thinking",),
        template="glm",
        processor="qwen_vl:Glm4v",
        vision_adapter="Glm4v",
        decoders={"glm4v_text": replace(_GLM4, interleaves_rope_table=True)},
    ),
    FamilySpec(
        title="LLaVA-1.5",
        model_types=("llava",),
        examples=("llava-hf/llava-1.5-7b-hf",),
        template="vicuna",
        processor="llava:Llava",
        vision_adapter="Llava",
    ),
    FamilySpec(
        title="LLaVA-NeXT",
        model_types=("llava_next",),
        examples=("llava-hf/llava-v1.6-mistral-7b-hf",),
        template="vicuna",
        processor="llava_next:LlavaNext",
        vision_adapter="LlavaNext",
    ),
    FamilySpec(
        title="LLaVA-OneVision",
        model_types=("llava_onevision",),
        examples=("llava-hf/llava-onevision-qwen2-0.5b-ov-hf",),
        template="chatml",
        processor="llava_next:LlavaOnevision",
        vision_adapter="LlavaOnevision",
    ),
    FamilySpec(
        title="InternVL",
        model_types=("internvl",),
        examples=("OpenGVLab/InternVL3-1B-hf",),
        template="chatml",
        processor="internvl:InternVL",
        vision_adapter="FixedTiles",
    ),
    FamilySpec(
        title="Llama, Mistral",
        model_types=("llama", "mistral"),
        examples=("HuggingFaceTB/SmolLM2-135M-Instruct", "mistralai/Mistral-7B-Instruct-v0.3"),
        template="vicuna",
        decoders={"llama": _LLAMA, "mistral": _LLAMA},
    ),
    FamilySpec(
        title="Qwen2, Qwen2.5, Qwen3",
        model_types=("qwen2", "qwen3"),
        examples=("Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen3-0.6B"),
        template="chatml",
        decoders={"qwen2": _LLAMA, "qwen3": _QWEN3},
    ),
    FamilySpec(
        title="GLM-4",
        model_types=("glm", "glm4"),
        examples=("zai-org/glm-4-9b-chat-hf", "zai-org/GLM-4-9B-0414"),
        template="glm",
        decoders={"glm": Architecture(is_neox_style=False), "glm4": _GLM4},
    ),
    FamilySpec(
        title="Gemma 3 (270M, 1B)",
        model_types=("gemma3_text",),
        examples=("google/gemma-3-1b-it",),
        template="gemma3",
        decoders={"gemma3_text": replace(_GEMMA, norm_offset=1, overflows_float16=True)},
    ),
)

NATIVE_TYPES = {model_type: family for family in FAMILIES for model_type in family.model_types}

# The types that a test compares with transformers on the generic backend. Any other may be tried.
GENERIC_TYPES = (
    "aria",
    "aya_vision",
    "cohere2_vision",
    "cohere_compass",
    "cosmos3_edge",
    "cosmos3_omni",
    "deepseek_ocr2",
    "deepseek_vl",
    "deepseek_vl_hybrid",
    "exaone4_5",
    "glm46v",
    "glm4v_moe",
    "glm_ocr",
    "glmga",
    "got_ocr2",
    "granite_docling",
    "hunyuan_vl",
    "hyperclovax_vision_v2",
    "janus",
    "kimi_k25",
    "lfm2_vl",
    "lfm3_vl",
    "lighton_ocr",
    "llava_next_video",
    "llava_onevision1_5",
    "minicpm_ocr",
    "minicpmv4_6",
    "minicpmv4_7",
    "mistral3",
    "muse_glimmer",
    "muse_spark",
    "nemotron_h_omni",
    "ovis2",
    "ovis2_5",
    "paddleocr_vl",
    "qianfan_ocr",
    "step3p7",
    "video_llama_3",
    "video_llava",
    "vipllava",
)
GENERIC = FamilySpec(title="Generic", model_types=GENERIC_TYPES, template="missing")
# The generic types that are published without a chat template.
GENERIC_WITH_TEMPLATE = {
    "deepseek_ocr2": replace(GENERIC, template="deepseek_ocr2"),
    "got_ocr2": replace(GENERIC, template="got_ocr2", turn_end="<|im_end|>"),
    "video_llava": replace(GENERIC, template="video_llava"),
}
