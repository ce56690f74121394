"""Declares every setting once. Its flag, FOVEAL_* variable and docs row are made from here."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from foveal.errors import ConfigError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_PROMPT = "Describe this image."

_UNITS = {"": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "FOVEAL_" + name.upper()


@dataclass(frozen=True)
class Kind:
    """A kind of value. `convert` takes text or the value itself, and may raise ValueError."""

    metavar: str
    wanted: str
    convert: Callable[[Any], Any]
    accepts: Callable[[Any], bool] = lambda _: True

    def read(self, value: Any, where: str) -> Any:
        try:
            if self.accepts(converted := self.convert(value)):
                return converted
        except (ValueError, TypeError, KeyError):
            pass
        raise ConfigError(f"{where} must be {self.wanted}, not {value!r}.")


def _whole(value: Any) -> int:
    return int(str(value))


def _size(value: Any) -> int:
    match = re.fullmatch(r"([\d.]+) *([a-z]*)", str(value).strip().lower())
    if not match:
        raise ValueError
    return int(float(match[1]) * _UNITS[match[2]])


def _switch(value: Any) -> bool:
    words = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
    return words[str(value).lower()]


def _names(value: Any) -> tuple[str, ...]:
    words = [value] if isinstance(value, str) else value
    return tuple(name for word in words for name in word.replace(",", " ").split())


def _image_count(value: Any) -> int:
    text = str(value).strip()
    return _whole(json.loads(text)["image"] if text[:1] == "{" else text.removeprefix("image="))


def one_of(*options: str) -> Kind:
    return Kind("|".join(options), "one of " + ", ".join(options), str, options.__contains__)


def _text(metavar: str) -> Kind:
    return Kind(metavar, "some text", str, bool)


COUNT = Kind("N", "a whole number above 0", _whole, lambda n: n > 0)
SIZE = Kind("SIZE", "a size such as 1000000 or 64MiB", _size, lambda n: n > 0)
SECONDS = Kind("SECONDS", "a number of seconds above 0", float, lambda s: 0 < s < math.inf)
SWITCH = Kind("", "true or false", _switch)
_COUNT_OR_NONE = Kind("N", "a whole number", _whole, lambda n: n >= 0)
_FRACTION = Kind("FRACTION", "above 0 and at most 1", float, lambda f: 0 < f <= 1)
_PORT = Kind("PORT", "a port from 0 to 65535", _whole, lambda n: 0 <= n < 65536)
_GRACE = Kind("SECONDS", "a number of seconds", float, lambda s: 0 <= s < math.inf)
_IMAGES = Kind("N", 'a count such as 4, image=4 or {"image": 4}', _image_count, lambda n: n >= 0)
_FOLDER = Kind("FOLDER", "a folder that exists", str, lambda path: Path(path).is_dir())
_DEVICE = Kind(
    "DEVICE",
    "auto, cpu, cuda or cuda:N",
    str,
    lambda name: bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", name)),
)
_QUANTIZATION = Kind(
    "int8|int4|fp8",
    "int8, int4, fp8, or the checkpoint's own format (awq, gptq, compressed-tensors or modelopt)",
    str,
    lambda name: bool(
        re.fullmatch(r"int[48]|fp8|(awq|gptq)(_marlin)?|compressed-tensors|modelopt(_\w+)?", name)
    ),
)
_KV_CACHE_DTYPE = replace(
    one_of("auto", "float16", "bfloat16", "fp8"),
    convert=lambda name: "fp8" if name == "fp8_e4m3" else name,
)
_HOSTS = Kind(
    "HOST",
    "host names alone, such as images.example.com",
    _names,
    lambda hosts: not any("/" in h or "*" in h or h.count(":") == 1 for h in hosts),
)
_ORIGINS = Kind(
    "ORIGIN",
    "origins such as https://example.com, or *",
    _names,
    lambda origins: all(origin in ("*", "null") or "://" in origin for origin in origins),
)


def _setting(kind: Kind, default: Any, description: str) -> Any:
    value = default if default is None else kind.convert(default)
    return field(default=value, metadata={"kind": kind, "help": description, "shown": default})


def _read_fields(settings: Any) -> None:
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        if value is not None or setting.default is not None:
            value = setting.metadata["kind"].read(value, flag(setting.name))
            object.__setattr__(settings, setting.name, value)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a model is loaded and what it accepts. `None` leaves the choice to foveal."""

    model: str = _setting(_text("MODEL"), DEFAULT_MODEL, "A Hugging Face name or a local folder.")
    chat_template: str | None = _setting(
        _text("FILE"), None, "A Jinja file, or the template itself, in place of the checkpoint's."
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

    device: str = _setting(
        _DEVICE, "auto", "cpu, cuda or cuda:N. auto takes a GPU if it finds one."
    )
    tensor_parallel_size: int = _setting(
        COUNT, 1, "Divide the model among this many GPUs of one machine, from --device on."
    )
    dtype: str = _setting(
        one_of("auto", "float32", "bfloat16", "float16"),
        "auto",
        "auto is float32 on a CPU and 16 bits on a GPU. On a CPU, float16 only rounds the weights "
        "and the KV cache, and so does bfloat16 unless the CPU has AVX-512 BF16.",
    )
    quantization: str | None = _setting(
        _QUANTIZATION,
        None,
        "Round a dense checkpoint's weights at load. A quantised one needs no flag, though vLLM's "
        "name for its format is accepted.",
    )
    kv_cache_dtype: str = _setting(
        _KV_CACHE_DTYPE,
        "auto",
        "auto is the type of --dtype, or float16 under --quantization on a CPU. fp8 uses the "
        "checkpoint's key and value scales, if it has any.",
    )
    kernels: str = _setting(
        one_of("auto", "cpu", "triton", "reference"),
        "auto",
        "auto falls back on the reference if the fast kernels fail their start-up check.",
    )
    enforce_eager: bool = _setting(
        SWITCH, False, "Decode without capturing graphs, on a GPU or a CPU."
    )
    num_speculative_tokens: int = _setting(
        _COUNT_OR_NONE,
        7,
        "Most draft tokens to verify for an answer in one step; 0 turns speculation off.",
    )
    max_model_len: int | None = _setting(
        COUNT, None, "Most tokens in a prompt and its answer. Default: the model's, if it fits."
    )
    max_num_seqs: int | None = _setting(
        COUNT, None, "Most answers decoded at once. Default: 32 on a CPU, 128 on a GPU."
    )
    max_num_batched_tokens: int | None = _setting(
        COUNT,
        None,
        "Most tokens in one step. Default: 512 on a CPU, and 8192 on a GPU, or 2048 if the weights "
        "leave under 16 GiB.",
    )
    kv_cache_tokens: int | None = _setting(
        COUNT,
        None,
        "Size of the KV cache. Default: the rest of --gpu-memory-utilization on a GPU; on a CPU "
        "1 GiB, with up to 256 MiB of cached prefixes. Each is raised to fit one full context.",
    )
    gpu_memory_utilization: float | None = _setting(
        _FRACTION, None, "The fraction of the GPU's memory to use. Default: 0.9."
    )
    encoder_cache_bytes: int = _setting(SIZE, "256MiB", "Size of the cache of tiles' embeddings.")
    image_cache_bytes: int = _setting(SIZE, "128MiB", "Size of the cache of preprocessed images.")
    engine_timeout: float = _setting(
        SECONDS,
        300,
        "Stop an engine that is loading or has work, and makes no progress in this time.",
    )

    allow_private_media: bool = _setting(
        SWITCH, False, "Fetch images from private, loopback and link-local addresses."
    )
    allowed_media_domains: tuple[str, ...] = _setting(
        _HOSTS, (), "Fetch images from these hosts only, private or not."
    )
    allowed_local_media_path: str | None = _setting(
        _FOLDER, None, "Read file: URLs under this folder."
    )
    media_timeout: float = _setting(SECONDS, 30, "Deadline for one image's whole download.")

    max_image_bytes: int = _setting(SIZE, "80MiB", "Largest image file.")
    max_image_pixels: int = _setting(COUNT, 210_000_000, "Most pixels in an image.")
    max_image_tokens: int | None = _setting(
        COUNT, None, "Shrink any image that would cost more tokens than this."
    )
    limit_mm_per_prompt: int = _setting(_IMAGES, 128, "Most images in a request.")
    max_text_chars: int = _setting(COUNT, 2_000_000, "Most characters of text in a request.")
    max_queued_requests: int = _setting(COUNT, 2048, "Most requests open at once.")
    max_queued_bytes: int = _setting(
        SIZE, "4GiB", "Most bytes of bodies, downloads and answers held by open requests."
    )
    max_preprocess_bytes: int = _setting(
        SIZE, "1GiB", "Memory for decoding images and tokenising. A larger job runs alone."
    )

    def __post_init__(self) -> None:
        _read_fields(self)
        context, cache = self.max_model_len, self.kv_cache_tokens
        if context and cache and cache < context:
            raise ConfigError(
                f"--kv-cache-tokens {cache} cannot hold one request of --max-model-len {context}; "
                f"use --kv-cache-tokens {context} or --max-model-len {cache}."
            )
        seqs, tokens = self.max_num_seqs, self.max_num_batched_tokens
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


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The settings that `foveal serve` adds."""

    host: str = _setting(_text("HOST"), "127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = _setting(_PORT, 8000, "The port to listen on; 0 takes a free one.")
    served_model_name: str | None = _setting(
        _text("NAME"), None, "The model's name in requests. Default: MODEL as given."
    )
    api_key: str | None = _setting(
        _text("KEY"),
        None,
        "Require this bearer token everywhere but the health checks and the page.",
    )
    allowed_origins: tuple[str, ...] = _setting(
        _ORIGINS, (), "Let web pages from these origins call the server (CORS); * for any."
    )
    max_body_bytes: int = _setting(SIZE, "128MiB", "Largest request body.")
    max_json_depth: int = _setting(COUNT, 64, "Deepest nesting in a request body.")
    keep_alive_interval: float = _setting(
        SECONDS, 5, "Send a comment on a stream that has been silent this long."
    )
    client_timeout: float = _setting(
        SECONDS, 60, "Drop a client that keeps its request, or its reading, waiting this long."
    )
    shutdown_grace: float = _setting(_GRACE, 25, "Time that open requests get after SIGTERM.")

    data_parallel_size: int = _setting(
        COUNT, 1, "Run this many replicas on Ray Serve, which foveal[ray] installs."
    )
    ray_address: str | None = _setting(
        _text("ADDRESS"), None, "Run the replicas on this Ray cluster: auto, or HOST:PORT."
    )
    cpus_per_replica: int | None = _setting(
        COUNT, None, "Cores that Ray reserves for a replica. Default: all of them, divided evenly."
    )

    def __post_init__(self) -> None:
        _read_fields(self)
