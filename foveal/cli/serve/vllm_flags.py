"""The flags of `vllm serve` that are no settings here. Each is translated, noted or refused."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from foveal.config.kinds import JSON_OBJECT, Kind
from foveal.config.settings import flag
from foveal.errors import ConfigError

SWITCHES = ("--language-model-only", "--disable-uvicorn-access-log")  # that stand for settings
# These tune vLLM's own machinery, or turn on what is always on here. A value of theirs that would
# change an answer is refused.
NO_EFFECT_SWITCHES = (
    "--async-scheduling",
    "--enable-expert-parallel",
    "--enable-eplb",
    "--trust-remote-code",
    "--enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--disable-chunked-mm-input",
    "--disable-custom-all-reduce",
    "--disable-log-stats",
    "--enable-log-requests",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
    "--skip-mm-profiling",
    "--enable-tower-connector-lora",
    "--fully-sharded-loras",
    "--specialize-active-lora",
)
NO_EFFECT_OPTIONS = (
    "--attention-backend",
    "--compilation-config",
    "--distributed-executor-backend",
    "--data-parallel-backend",
    "--guided-decoding-backend",
    "--structured-outputs-config",
    "--mm-encoder-tp-mode",
    "--mm-encoder-attn-backend",
    "--mm-processor-cache-type",
    "--block-size",
    "--swap-space",
    "--api-server-count",
    "--chat-template-content-format",
    "--moe-backend",
    "--all2all-backend",
    "--max-cudagraph-capture-size",
    "--mamba-cache-mode",
    "--model-loader-extra-config",
    "--max-cpu-loras",
    "--lora-extra-vocab-size",
)
# Each with the value that foveal has anyway, if any, and what to do instead.
REFUSED = {
    "--pipeline-parallel-size": ("1", "use --tensor-parallel-size"),
    "--tokenizer-mode": ("auto", "transformers' tokenizer is always used"),
    "--logits-processors": (
        "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor",
        "foveal runs no plug-in, though DeepSeek-OCR's is built in",
    ),
    "--lora-dtype": ("auto", "an adapter has the type of the activations, so leave it out"),
    "--lora-target-modules": (None, "all of an adapter is applied, so leave it out"),
    "--default-mm-loras": (None, "put the adapter in --lora-modules, and name it in requests"),
    "--tokenizer": (None, "put its files in a local copy of the model's folder"),
    "--download-dir": (None, "set HF_HUB_CACHE"),
    "--kv-cache-memory-bytes": (None, "use --kv-cache-tokens"),
    "--cpu-offload-gb": ("0", "use a quantised checkpoint, or --tensor-parallel-size"),
}
# Entries of --structured-outputs-config that change no answer here, whatever their values. JSON
# is always written without free whitespace.
_IDLE_GRAMMAR_ENTRIES = ("backend", "disable_fallback", "disable_any_whitespace")
_IDLE_LOADER_ENTRIES = (
    "enable_multithread_load",
    "enable_weights_track",
    "num_threads",
    "concurrency",
    "distributed",
    "memory_limit",
)
_GIB = Kind("GIB", "a number of GiB", float, lambda size: 0 <= size < 2**20)


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS}
    for name in NO_EFFECT_SWITCHES:
        parser.add_argument(name, action=argparse.BooleanOptionalAction, **hidden)
    for name in NO_EFFECT_OPTIONS:
        parser.add_argument(name, **hidden)
    for name in REFUSED:
        short = ["-pp"] if name == "--pipeline-parallel-size" else []
        parser.add_argument(name, *short, nargs="?", const="", **hidden)
    parser.add_argument(
        "--language-model-only", action="store_true", default=None, help="Take no images."
    )
    parser.add_argument(
        "--mm-processor-cache-gb", metavar="GIB", help="--image-cache-bytes, in GiB."
    )
    parser.add_argument("--disable-uvicorn-access-log", action="store_true", default=None, **hidden)


def translate(args: argparse.Namespace) -> list[str]:
    """Sets the settings that vLLM's flags stand for, and returns the flags that have no effect."""
    _refuse_unsupported(args)
    if args.language_model_only:
        args.limit_mm_per_prompt = 0
        args.limit_videos_per_prompt = 0
    if args.mm_processor_cache_gb is not None:
        size = _GIB.read(args.mm_processor_cache_gb, "--mm-processor-cache-gb")
        _set_default(args, "image_cache_bytes", int(size * 2**30))
    if args.disable_uvicorn_access_log or args.enable_log_requests is False:
        _set_default(args, "disable_log_requests", True)
        args.enable_log_requests = None
    _translate_structured_outputs(args)
    loader = _read_object(args.model_loader_extra_config, "--model-loader-extra-config")
    _refuse_entries("--model-loader-extra-config", loader, _IDLE_LOADER_ENTRIES)
    return _idle_flags(args)


def _values_by_flag(args: argparse.Namespace) -> dict[str, object]:
    return {flag(name): value for name, value in vars(args).items()}


def _refuse_unsupported(args: argparse.Namespace) -> None:
    values = _values_by_flag(args)
    for name, (neutral, remedy) in REFUSED.items():
        if values[name] not in (None, neutral):
            raise ConfigError(f"{name} is not supported; {remedy}.")
    if args.chat_template_content_format not in (None, "auto", "openai"):
        raise ConfigError(
            "--chat-template-content-format must be auto or openai; leave it out, and a template "
            "that takes only strings is given strings."
        )


def _idle_flags(args: argparse.Namespace) -> list[str]:
    values = _values_by_flag(args)
    idle = []
    for name in NO_EFFECT_SWITCHES + NO_EFFECT_OPTIONS:
        value = values[name]
        if value is not None:
            idle.append(f"--no-{name[2:]}" if value is False else name)
    return idle


def _translate_structured_outputs(args: argparse.Namespace) -> None:
    config = _read_object(args.structured_outputs_config, "--structured-outputs-config")
    _set_default(args, "reasoning_parser", config.pop("reasoning_parser", None) or None)
    _refuse_entries("--structured-outputs-config", config, _IDLE_GRAMMAR_ENTRIES)
    # The older flag has its options after a colon, as in xgrammar:no-fallback.
    options = (args.guided_decoding_backend or "").partition(":")[2].split(",")
    _refuse_entries(
        "--guided-decoding-backend",
        dict.fromkeys(filter(None, options), True),
        ("no-fallback", "disable-any-whitespace"),
    )


def _refuse_entries(name: str, config: Mapping[str, object], idle_keys: Sequence[str]) -> None:
    """Refuses each entry of a flag's object that is turned on, unless it is known to be idle."""
    for key, value in config.items():
        if value and key not in idle_keys:
            raise ConfigError(f"{key} in {name} is not supported; leave it out.")


def _read_object(text: str | None, name: str) -> dict[str, Any]:
    return {} if text is None else dict(JSON_OBJECT.read(text, name))


def _set_default(args: argparse.Namespace, setting: str, value: object) -> None:
    """Sets a setting, unless its own flag was given."""
    if getattr(args, setting) is None:
        setattr(args, setting, value)
