"""The flags of `vllm serve` that are no settings here. Each is translated, noted or refused."""

import argparse
import json
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from foveal.config.files import merged
from foveal.config.kinds import JSON_OBJECT, Kind
from foveal.errors import ConfigError

# These tune vLLM's own machinery, or turn on what is always on here. None changes an answer.
NO_EFFECT_SWITCHES = (
    *("--async-scheduling", "--enable-expert-parallel", "--enable-eplb", "--trust-remote-code"),
    *("--enable-auto-tool-choice", "--enable-chunked-prefill", "--disable-chunked-mm-input"),
    *("--disable-custom-all-reduce", "--disable-log-stats", "--enable-log-requests"),
    *("--enable-prompt-tokens-details", "--enable-request-id-headers", "--skip-mm-profiling"),
)
NO_EFFECT_OPTIONS = (
    *("--attention-backend", "--compilation-config", "--distributed-executor-backend"),
    *("--data-parallel-backend", "--guided-decoding-backend", "--structured-outputs-config"),
    *("--mm-encoder-tp-mode", "--mm-encoder-attn-backend", "--mm-processor-cache-type"),
    *("--speculative-config", "--block-size", "--swap-space", "--api-server-count"),
    *("--chat-template-content-format", "--moe-backend", "--all2all-backend"),
    *("--max-cudagraph-capture-size", "--mamba-cache-mode", "--model-loader-extra-config"),
)
# Each with the value that foveal has anyway, if any, and what to do instead.
REFUSED = {
    "--pipeline-parallel-size": ("1", "use --tensor-parallel-size"),
    "--tokenizer-mode": ("auto", "transformers' tokenizer is always used"),
    "--logits-processors": (
        "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor",
        "foveal runs no plug-in, though DeepSeek-OCR's is built in",
    ),
    "--enable-lora": (None, "give the adapter as MODEL, and it is merged into its base"),
    "--lora-modules": (None, "give the adapter as MODEL, and it is merged into its base"),
    "--tokenizer": (None, "put its files in a local copy of the model's folder"),
    "--download-dir": (None, "set HF_HUB_CACHE"),
    "--kv-cache-memory-bytes": (None, "use --kv-cache-tokens"),
    "--cpu-offload-gb": ("0", "use a quantised checkpoint, or --tensor-parallel-size"),
}
_GIB = Kind("GIB", "a number of GiB", float, lambda size: 0 <= size < 2**20)
_DOTTED = re.compile(r"(--[\w-]+)\.([\w.-]+)(?:=(.*))?", re.DOTALL)


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS}
    for name in NO_EFFECT_SWITCHES:
        parser.add_argument(name, action=argparse.BooleanOptionalAction, **hidden)
    for name in NO_EFFECT_OPTIONS:
        parser.add_argument(name, **hidden)
    for name in REFUSED:
        short = ["-pp"] if name == "--pipeline-parallel-size" else []
        parser.add_argument(name, *short, nargs="?", const="", **hidden)
    parser.add_argument("--language-model-only", action="store_true", help="Take no images.")
    parser.add_argument(
        "--mm-processor-cache-gb", metavar="GIB", help="--image-cache-bytes, in GiB."
    )
    parser.add_argument("--disable-uvicorn-access-log", action="store_true", **hidden)


def translate(args: argparse.Namespace) -> list[str]:
    """Sets the settings that vLLM's flags stand for, and returns the flags that have no effect."""

    def given(name: str) -> Any:
        return getattr(args, name[2:].replace("-", "_"))

    for name, (neutral, remedy) in REFUSED.items():
        if given(name) not in (None, neutral):
            raise ConfigError(f"{name} is not supported; {remedy}.")
    if args.language_model_only:
        args.limit_mm_per_prompt = args.limit_videos_per_prompt = 0
    if (size := args.mm_processor_cache_gb) is not None:
        args.image_cache_bytes = int(_GIB.read(size, "--mm-processor-cache-gb") * 2**30)
    if args.disable_uvicorn_access_log or args.enable_log_requests is False:
        args.disable_log_requests, args.enable_log_requests = True, None
    if args.speculative_config is not None:
        config = JSON_OBJECT.read(args.speculative_config, "--speculative-config")
        if config.get("method") == "ngram" and "num_speculative_tokens" in config:
            args.num_speculative_tokens = config["num_speculative_tokens"]
            args.speculative_config = None
    if args.structured_outputs_config is not None:
        config = JSON_OBJECT.read(args.structured_outputs_config, "--structured-outputs-config")
        args.reasoning_parser = args.reasoning_parser or config.get("reasoning_parser")
    names = (name for name in (*NO_EFFECT_SWITCHES, *NO_EFFECT_OPTIONS) if given(name) is not None)
    return [f"--no-{name[2:]}" if given(name) is False else name for name in names]


def join_dotted(words: Sequence[str]) -> list[str]:
    """Turns `--flag.key value` into `--flag '{"key": value}'`, joined with any JSON it has."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(words)
    for word in remaining:
        if not (match := _DOTTED.fullmatch(word)):
            plain.append(word)
            continue
        name, keys, text = match[1].replace("_", "-"), match[2].split("."), match[3]
        if text is None and (text := next(remaining, None)) is None:
            raise ConfigError(f"{word} needs a value.")
        level = objects.setdefault(name, {})
        for key in keys[:-1]:
            if not isinstance(level.get(key), dict):
                level[key] = {}
            level = level[key]
        try:
            level[keys[-1]] = json.loads(text)
        except ValueError:
            level[keys[-1]] = text
    for name, entries in objects.items():
        pairs = (
            word.split("=", 1) if "=" in word else [word, after]
            for word, after in pairwise([*plain, ""])
        )
        wholes = [JSON_OBJECT.read(value, name) for flag, value in pairs if flag == name]
        plain.append(f"{name}={json.dumps(merged(wholes[-1], entries) if wholes else entries)}")
    return plain
