"""Declares every setting once. Its flag, FOVEAL_* variable and docs row are made from here."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from foveal.config.kinds import (
    CONTEXT,
    COUNT,
    COUNT_OR_NONE,
    DEFAULT_IMAGE_COUNT,
    DEFAULT_VIDEO_COUNT,
    DEVICE,
    DTYPE,
    FILE,
    FOLDER,
    FRACTION,
    GENERATION_CONFIG,
    GRACE,
    HOSTS,
    IMAGES,
    INTEGER,
    JSON_OBJECT,
    KV_CACHE_DTYPE,
    MEDIA_OPTIONS,
    ORIGINS,
    PORT,
    PROCESSOR_KWARGS,
    QUANTIZATION,
    ROOT_PATH,
    SECONDS,
    SIZE,
    SIZE_OR_NONE,
    SWITCH,
    Kind,
    one_of,
    read_counts,
    several,
    text,
)
from foveal.config.lora_modules import LORA_MODULES, LoraModule
from foveal.config.speculative import SpeculativeConfig
from foveal.errors import ConfigError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_PROMPT = "Describe this image."
DESCRIPTION_PROMPT = "Write one detailed paragraph about what this image shows."  # describe-image's

# vLLM's names for the formats that foveal parses, each with foveal's own name for that format.
REASONING_PARSERS = {
    "qwen3": "think",
    "deepseek_r1": "think",
    "glm45": "think",
    "minicpmv": "think",
    "gemma4": "gemma",
    "mistral": "mistral",
}
TOOL_CALL_PARSERS = {
    "hermes": "hermes",
    "qwen3_coder": "xml",
    "qwen3_xml": "xml",
    "gemma4": "gemma",
    "mistral": "mistral",
    "llama3_json": "llama",
}

MAX_LORA_RANK = 512
_MAX_LORAS = 256
_NUM_SPECULATIVE_TOKENS = 7
LORA_SETTINGS = ("enable_lora", "max_loras", "max_lora_rank")  # which only a server can use


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "FOVEAL_" + name.upper()


def _setting(kind: Kind, default: Any, description: str) -> Any:
    value = default if default is None else kind.convert(default)
    metadata = {"kind": kind, "help": description, "shown": default}
    # Settings stay hashable, though a few are mappings.
    return field(default=value, metadata=metadata, hash=kind.metavar != "JSON")


def _count_up_to(most: int) -> Kind:
    return replace(
        COUNT, wanted=f"a whole number from 1 to {most}", accepts=lambda n: 0 < n <= most
    )


def _read_fields(settings: "Settings | ServerSettings") -> None:
    """Converts and checks each field, which may have been given as text."""
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        if value is not None or setting.default is not None:
            value = setting.metadata["kind"].read(value, flag(setting.name))
            object.__setattr__(settings, setting.name, value)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a model is loaded and what it accepts. `None` leaves the choice to foveal."""

    model: str = _setting(text("MODEL"), DEFAULT_MODEL, "A Hugging Face name or a local folder.")
    revision: str | None = _setting(
        text("REVISION"), None, "The branch, tag or commit of a model on the hub."
    )
    hf_overrides: dict[str, Any] | None = _setting(
        JSON_OBJECT, None, "Entries that replace those of the checkpoint's config.json."
    )
    chat_template: str | None = _setting(
        text("FILE"), None, "A Jinja file, or the template itself, in place of the checkpoint's."
    )
    default_chat_template_kwargs: dict[str, Any] | None = _setting(
        JSON_OBJECT, None, "Variables for the template, which a request's own replace."
    )
    reasoning_parser: str | None = _setting(
        one_of(*REASONING_PARSERS), None, "The tags that the model thinks in. Default: its own."
    )
    tool_call_parser: str | None = _setting(
        one_of(*TOOL_CALL_PARSERS),
        None,
        "Stop the start unless this is the format of the model's tool calls.",
    )
    generation_config: str = _setting(
        GENERATION_CONFIG,
        "auto",
        "Where the sampling defaults come from: the checkpoint, nowhere (vllm), or a folder.",
    )
    override_generation_config: dict[str, Any] | None = _setting(
        JSON_OBJECT, None, "Sampling defaults that replace those, and max_new_tokens as a cap."
    )
    seed: int | None = _setting(
        INTEGER, None, "Give requests without a seed the same draws in every run, by their order."
    )
    load_format: str = _setting(
        one_of("auto", "safetensors", "dummy"),
        "auto",
        "dummy makes up random weights and downloads none, for sizing and benchmarks.",
    )
    model_impl: str = _setting(
        one_of("auto", "native", "transformers"),
        "auto",
        "auto runs a model natively if it can, and otherwise from transformers' own classes.",
    )
    runner: str = _setting(
        one_of("auto", "generate", "pooling"),
        "auto",
        "pooling embeds or scores. auto does so if a checkpoint has sentence-transformers files.",
    )
    convert: str = _setting(
        one_of("auto", "none", "embed", "classify"),
        "auto",
        "Make a chat model embed by its last token, or score by its odds of yes against no.",
    )

    enable_lora: bool = _setting(
        SWITCH, False, "Keep room beside the model for the adapters that a server's requests name."
    )
    max_loras: int = _setting(
        _count_up_to(_MAX_LORAS), 4, "Most adapters in one batch. Requests for others wait."
    )
    max_lora_rank: int = _setting(_count_up_to(MAX_LORA_RANK), 16, "Highest rank of an adapter.")

    device: str = _setting(DEVICE, "auto", "cpu, cuda or cuda:N. auto takes a GPU if it finds one.")
    tensor_parallel_size: int = _setting(
        COUNT, 1, "Divide the model among this many GPUs of one machine, from --device on."
    )
    dtype: str = _setting(
        DTYPE,
        "auto",
        "auto is float32 on a CPU and 16 bits on a GPU. On a CPU, float16 only rounds the weights "
        "and the KV cache, and so does bfloat16 unless the CPU has AVX-512 BF16.",
    )
    quantization: str | None = _setting(
        QUANTIZATION,
        None,
        "Round a dense checkpoint's weights at load. A quantised one needs no flag, though vLLM's "
        "name for its format is accepted.",
    )
    kv_cache_dtype: str = _setting(
        KV_CACHE_DTYPE,
        "auto",
        "auto is the type of --dtype, or float16 under --quantization on a CPU. fp8 uses the "
        "checkpoint's key and value scales, if it has any.",
    )
    kernels: str = _setting(
        one_of("auto", "cpu", "triton", "reference"),
        "auto",
        "auto falls back on the reference if the fast kernels fail their start-up check.",
    )
    cpu_products: str = _setting(
        one_of("auto", "vector", "onednn"),
        "auto",
        "What multiplies a CPU's large matrices. auto times both once, and keeps the result. Name "
        "one to get the same bits from the same requests after any start.",
    )
    enforce_eager: bool = _setting(
        SWITCH, False, "Decode without capturing graphs, on a GPU or a CPU."
    )
    num_speculative_tokens: int = _setting(
        COUNT_OR_NONE,
        _NUM_SPECULATIVE_TOKENS,
        "Most draft tokens to verify for an answer in one step; 0 turns speculation off.",
    )
    speculative_config: dict[str, Any] | None = _setting(
        JSON_OBJECT, None, "Draft with Qwen3.5's MTP head, or with a Gemma 4 assistant."
    )
    max_model_len: int | None = _setting(
        CONTEXT, None, "Most tokens in a prompt and its answer. Default: the model's, if it fits."
    )
    max_num_seqs: int | None = _setting(
        COUNT,
        None,
        "Most answers decoded at once. Default: 32 on a CPU, or 64 to pool, and 128 on a GPU.",
    )
    max_num_batched_tokens: int | None = _setting(
        COUNT,
        None,
        "Most tokens in one step. Default: 512 on a CPU, or 1280 to pool. On a GPU 8192, or 2048 "
        "if the weights leave under 16 GiB.",
    )
    kv_cache_tokens: int | None = _setting(
        COUNT,
        None,
        "Size of the KV cache. Default: the rest of --gpu-memory-utilization on a GPU; on a CPU "
        "1 GiB, with up to 256 MiB of cached prefixes. Each is raised to fit one full context.",
    )
    gpu_memory_utilization: float | None = _setting(
        FRACTION, None, "The fraction of the GPU's memory to use. Default: 0.9."
    )
    enable_prefix_caching: bool = _setting(
        SWITCH, True, "Reuse the keys and the images' embeddings of earlier requests."
    )
    encoder_cache_bytes: int = _setting(SIZE, "256MiB", "Size of the cache of tiles' embeddings.")
    image_cache_bytes: int = _setting(
        SIZE_OR_NONE, "128MiB", "Size of the cache of preprocessed images."
    )
    engine_timeout: float = _setting(
        SECONDS,
        300,
        "Stop an engine that is loading or has work, and makes no progress in this time.",
    )

    allow_private_media: bool = _setting(
        SWITCH, False, "Fetch images from private, loopback and link-local addresses."
    )
    allowed_media_domains: tuple[str, ...] = _setting(
        HOSTS, (), "Fetch images from these hosts only, private or not."
    )
    allowed_local_media_path: str | None = _setting(
        FOLDER, None, "Read file: URLs under this folder."
    )
    media_timeout: float = _setting(SECONDS, 30, "Deadline for one image's whole download.")

    max_image_bytes: int = _setting(
        SIZE, "80MiB", "Largest file of an image, a document or a video."
    )
    max_image_pixels: int = _setting(COUNT, 210_000_000, "Most pixels in an image.")
    max_image_tokens: int | None = _setting(
        COUNT,
        None,
        "Shrink any image that would cost more tokens than this. Default: half of a context that "
        "memory has shortened.",
    )
    mm_processor_kwargs: dict[str, Any] | None = _setting(
        PROCESSOR_KWARGS,
        None,
        "An image's min_pixels, max_pixels, size or max_soft_tokens; a video's fps or num_frames.",
    )
    limit_mm_per_prompt: int = _setting(
        IMAGES,
        DEFAULT_IMAGE_COUNT,
        "Most images in a request; JSON may count videos too. With no images and no videos, no "
        "vision tower is loaded.",
    )
    limit_videos_per_prompt: int = _setting(
        COUNT_OR_NONE,
        None,  # replaced by a count in __post_init__
        f"Most videos in a request. Default: {DEFAULT_VIDEO_COUNT}, or 0 if no images are taken.",
    )
    media_io_kwargs: dict[str, Any] | None = _setting(
        MEDIA_OPTIONS, None, "The fps or num_frames at which a video is sampled."
    )
    max_text_chars: int = _setting(COUNT, 2_000_000, "Most characters of text in a request.")
    max_queued_requests: int = _setting(COUNT, 2048, "Most requests open at once.")
    max_queued_bytes: int = _setting(
        SIZE, "4GiB", "Most bytes of bodies, downloads and answers held by open requests."
    )
    max_preprocess_bytes: int = _setting(
        SIZE, "1GiB", "Memory for decoding images and tokenising. A larger job runs alone."
    )

    def __post_init__(self) -> None:
        limits = self.limit_mm_per_prompt  # reading the field keeps only its count of images
        _read_fields(self)
        object.__setattr__(self, "limit_videos_per_prompt", self._video_limit(read_counts(limits)))
        object.__setattr__(self, "num_speculative_tokens", self._draft_limit(self.speculation))
        context = self.max_model_len
        cache = self.kv_cache_tokens
        if context and cache and cache < context:
            raise ConfigError(
                f"--kv-cache-tokens {cache} cannot hold one request of --max-model-len {context}; "
                f"use --kv-cache-tokens {context} or --max-model-len {cache}."
            )
        seqs = self.max_num_seqs
        tokens = self.max_num_batched_tokens
        if seqs and tokens and tokens < seqs:
            raise ConfigError(
                f"--max-num-batched-tokens {tokens} cannot give a token to each of --max-num-seqs "
                f"{seqs}; use --max-num-batched-tokens {seqs} or --max-num-seqs {tokens}."
            )
        if self.allow_private_media and self.allowed_media_domains:
            raise ConfigError(
                "--allow-private-media allows every host and --allowed-media-domains only some; "
                "use --allowed-media-domains alone, as its hosts may be private."
            )

    @property
    def takes_media(self) -> bool:
        """Whether a request may have an image or a video, and so a vision tower is needed."""
        return self.limit_mm_per_prompt > 0 or self.limit_videos_per_prompt > 0

    @property
    def num_lora_slots(self) -> int:
        return self.max_loras if self.enable_lora else 0

    @property
    def speculation(self) -> SpeculativeConfig:
        return SpeculativeConfig.read(self.speculative_config or {})

    @property
    def may_use_drafter(self) -> bool:
        """Whether a drafter is asked for, and no other setting rules it out."""
        config = self.speculation
        has_tokens = self.num_speculative_tokens > 0 and config.num_drafter_tokens > 0
        runs_here = self.tensor_parallel_size == 1 and self.model_impl != "transformers"
        return config.names_a_drafter and has_tokens and runs_here

    def limit_images_to_fit(self, context: int, max_positions: int) -> int | None:
        """Returns the most tokens for an image, if memory has shortened the model's `context`.

        An ordinary photo could otherwise outgrow it. A size that the user chose is left alone.
        """
        is_chosen = self.max_model_len or self.kv_cache_tokens or self.max_image_tokens
        return context // 2 if context < max_positions and not is_chosen else None

    def _draft_limit(self, config: SpeculativeConfig) -> int:
        """Returns the count of draft tokens of its own flag, or if that is the default, vLLM's."""
        if self.num_speculative_tokens != _NUM_SPECULATIVE_TOKENS:
            return self.num_speculative_tokens
        count = config.num_speculative_tokens
        if count is None:
            return _NUM_SPECULATIVE_TOKENS
        if count == 0 or config.method == "ngram":
            return count
        return max(_NUM_SPECULATIVE_TOKENS, count)

    def _video_limit(self, counts: dict[str, int]) -> int:
        """Returns the count of videos that was asked for, or else one that follows the images'."""
        if "video" in counts:
            return counts["video"]
        if self.limit_videos_per_prompt is not None:
            return self.limit_videos_per_prompt
        return DEFAULT_VIDEO_COUNT if self.limit_mm_per_prompt else 0


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The settings that `foveal serve` adds."""

    host: str = _setting(text("HOST"), "127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = _setting(PORT, 8000, "The port to listen on; 0 takes a free one.")
    published_at: str | None = _setting(
        text("HOST:PORT"),
        None,
        "Where a container's port is published. On loopback, web pages are checked as they are "
        "with --host 127.0.0.1.",
    )
    root_path: str | None = _setting(
        ROOT_PATH, None, "The prefix under which a proxy offers the server, stripped or not."
    )
    ssl_certfile: str | None = _setting(FILE, None, "Serve HTTPS with this certificate chain.")
    ssl_keyfile: str | None = _setting(FILE, None, "Its private key, unless that file has it.")
    served_model_name: tuple[str, ...] | None = _setting(
        several("NAME"),
        None,
        "The model's names in requests. Replies have the first. Several models take one each. "
        "Default: MODEL as given.",
    )
    max_loaded_models: int | None = _setting(
        COUNT, None, "Most of several models to keep loaded. Default: as many as fit in memory."
    )
    idle_timeout: float | None = _setting(
        SECONDS, None, "Unload a model that has had no request for this long. Default: never."
    )
    lora_modules: tuple[LoraModule, ...] = _setting(
        LORA_MODULES, (), "Serve these LoRA adapters, each under its name, with --enable-lora."
    )
    allowed_lora_path: str | None = _setting(
        FOLDER, None, "Turn on the routes that load and unload adapters, from this folder only."
    )
    api_key: tuple[str, ...] | None = _setting(
        several("KEY"),
        None,
        "Require one of these keys everywhere but the health checks and the page.",
    )
    share_cache_between_keys: bool = _setting(
        SWITCH, False, "Let one key's requests reuse the cached prefixes and images of another's."
    )
    log_format: str = _setting(one_of("text", "json"), "text", "json is one object on each line.")
    disable_log_requests: bool = _setting(SWITCH, False, "Log no line for each request.")
    uvicorn_log_level: str = _setting(
        one_of("trace", "debug", "info", "warning", "error", "critical"),
        "info",
        "Above info, no line is logged for a request. Below it, uvicorn's own are shown too.",
    )
    response_store_bytes: int = _setting(
        SIZE_OR_NONE, "256MiB", "Memory for the conversations that previous_response_id continues."
    )
    response_store_seconds: float = _setting(SECONDS, 3600, "How long each of those is kept.")
    allowed_origins: tuple[str, ...] = _setting(
        ORIGINS,
        (),
        "Let web pages from these origins call the server; * for any. Others get a 403.",
    )
    max_body_bytes: int = _setting(SIZE, "128MiB", "Largest request body.")
    max_json_depth: int = _setting(COUNT, 64, "Deepest nesting in a request body.")
    keep_alive_interval: float = _setting(
        SECONDS, 5, "Send a comment on a stream that has been silent this long."
    )
    client_timeout: float = _setting(
        SECONDS, 60, "Drop a client that keeps its request, or its reading, waiting this long."
    )
    shutdown_grace: float = _setting(GRACE, 25, "Time that open requests get after SIGTERM.")

    data_parallel_size: int = _setting(
        COUNT, 1, "Run this many replicas on Ray Serve, which foveal[ray] installs."
    )
    ray_address: str | None = _setting(
        text("ADDRESS"), None, "Run the replicas on this Ray cluster: auto, or HOST:PORT."
    )
    cpus_per_replica: int | None = _setting(
        COUNT, None, "Cores that Ray reserves for a replica. Default: all of them, divided evenly."
    )

    def __post_init__(self) -> None:
        _read_fields(self)
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ConfigError("--ssl-keyfile needs its certificate; add --ssl-certfile.")
        if self.idle_timeout and self.has_replicas:
            raise ConfigError("Replicas keep their model loaded; leave --idle-timeout out.")
        if self.cpus_per_replica and not self.has_replicas:
            raise ConfigError(
                "--cpus-per-replica needs --data-parallel-size or --ray-address; add one."
            )

    @property
    def has_replicas(self) -> bool:
        return self.data_parallel_size > 1 or bool(self.ray_address)
