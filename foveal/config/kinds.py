"""The kinds of value that a setting can have, in foveal's spellings and in vLLM's."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foveal.config.processor_kwargs import read_processor_kwargs
from foveal.config.video_options import read_video_options
from foveal.errors import ConfigError, RequestError

DEFAULT_IMAGE_COUNT = 128
DEFAULT_VIDEO_COUNT = 8

_UNITS = {"": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True)
class Kind:
    """A kind of value. `convert` takes text or the value itself, and may raise ValueError."""

    metavar: str
    wanted: str
    convert: Callable[[Any], Any]
    accepts: Callable[[Any], bool] = lambda _: True
    takes_several: bool = False  # words after its flag, none of which is split
    is_list: bool = False

    def read(self, value: Any, where: str) -> Any:
        try:
            converted = self.convert(value)
            if self.accepts(converted):
                return converted
        except (ValueError, TypeError, KeyError, RequestError):
            pass
        raise ConfigError(f"{where} must be {self.wanted}, not {value!r}.")


def _whole(value: Any) -> int:
    """Reads a whole number, with vLLM's suffixes: 4k is 4,000, and 4K is 4,096."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])|(\d+)([KMG])", str(value).strip())
    if not match:
        return int(str(value))
    number, suffix = filter(None, match.groups())
    base = 1000 if suffix.islower() else 1024
    return round(float(number) * int(base ** ("kmg".index(suffix.lower()) + 1)))


def _json_object(value: Any) -> dict[str, Any]:
    parsed = json.loads(value) if isinstance(value, str) else value
    if not isinstance(parsed, Mapping):
        raise TypeError
    return dict(parsed)


def _size(value: Any) -> int:
    match = re.fullmatch(r"([\d.]+) *([a-z]*)", str(value).strip().lower())
    if not match:
        raise ValueError
    return int(float(match[1]) * _UNITS[match[2]])


def _switch(value: Any) -> bool:
    words = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
    return words[str(value).lower()]


def is_json_list(text: str) -> bool:
    """Says whether a text looks like a list of strings in JSON."""
    return bool(re.fullmatch(r'\s*\[\s*(".*)?\]\s*', text, re.DOTALL))


def _root_path(value: Any) -> str:
    inner = str(value).strip("/")
    return f"/{inner}" if inner else ""


def _names(value: Any) -> tuple[str, ...]:
    """Takes words, a list separated by commas, or vLLM's list in JSON."""
    names: list[str] = []
    for word in [value] if isinstance(value, str) else value:
        if is_json_list(word):
            names += map(str, json.loads(word))
        else:
            names += word.replace(",", " ").split()
    return tuple(names)


def read_counts(value: Any) -> dict[str, int]:
    """Takes a count of images, or vLLM's count for each modality. No audio is taken at all."""
    if isinstance(value, Mapping) or str(value).lstrip().startswith("{"):
        counts = _json_object(value)
    elif "=" in str(value):
        counts = dict(pair.strip().split("=") for pair in value.split(","))
    else:
        return {"image": _whole(value)}
    if not counts.keys() <= {"image", "video", "audio"}:
        raise KeyError
    return {modality: _media_count(count) for modality, count in counts.items()}


def _media_count(value: Any) -> int:
    count = _whole(value["count"] if isinstance(value, dict) else value)
    if count < 0:
        raise ValueError
    return count


def _image_count(value: Any) -> int:
    return read_counts(value).get("image", DEFAULT_IMAGE_COUNT)


def _media_options(value: Any) -> dict[str, Any]:
    return {"video": read_video_options(_json_object(value), "")}


def one_of(*options: str, **aliases: str) -> Kind:
    def convert(name: Any) -> str:
        return aliases.get(name, str(name))

    return Kind("|".join(options), "one of " + ", ".join(options), convert, options.__contains__)


def several(metavar: str) -> Kind:
    """Returns the kind that takes one text or a list of them, none of which is split."""

    def convert(value: Any) -> tuple[str, ...]:
        return tuple(map(str, value if isinstance(value, list | tuple) else [value]))

    return Kind(
        metavar,
        "some text",
        convert,
        accepts=lambda texts: bool(texts) and all(texts),
        takes_several=True,
        is_list=True,
    )


def text(metavar: str) -> Kind:
    return Kind(metavar, "some text", str, bool)


COUNT = Kind("N", "a whole number above 0", _whole, lambda n: n > 0)
SIZE = Kind("SIZE", "a size such as 1000000 or 64MiB", _size, lambda n: n > 0)
SIZE_OR_NONE = replace(SIZE, accepts=lambda n: n >= 0)
INTEGER = Kind("N", "a whole number", _whole)
CONTEXT = Kind(
    "N",
    "a number of tokens such as 8192 or 8K, or -1 for the most that fits",
    lambda value: None if str(value).lower() in ("-1", "auto") else _whole(value),
    lambda n: n is None or n > 0,
)
DTYPE = one_of("auto", "float32", "bfloat16", "float16", half="float16", float="float32")
JSON_OBJECT = Kind("JSON", "a JSON object", _json_object)
PROCESSOR_KWARGS = Kind(
    "JSON",
    "a JSON object of min_pixels, max_pixels, size, max_soft_tokens, fps or num_frames",
    lambda value: read_processor_kwargs(_json_object(value), "").flatten(),
)
MEDIA_OPTIONS = Kind("JSON", 'a JSON object such as {"video": {"fps": 1}}', _media_options)
FILE = Kind("FILE", "a file that exists", str, lambda path: Path(path).is_file())
GENERATION_CONFIG = Kind(
    "auto|vllm|FOLDER",
    "auto, vllm, or a folder that has a generation_config.json",
    str,
    lambda name: name in ("auto", "vllm") or Path(name, "generation_config.json").is_file(),
)
SECONDS = Kind("SECONDS", "a number of seconds above 0", float, lambda s: 0 < s < math.inf)
SWITCH = Kind("", "true or false", _switch)
COUNT_OR_NONE = Kind("N", "a whole number", _whole, lambda n: n >= 0)
FRACTION = Kind("FRACTION", "above 0 and at most 1", float, lambda f: 0 < f <= 1)
PORT = Kind("PORT", "a port from 0 to 65535", _whole, lambda n: 0 <= n < 65536)
GRACE = Kind("SECONDS", "a number of seconds", float, lambda s: 0 <= s < math.inf)
IMAGES = Kind("N", 'a count such as 4, image=4 or {"image": 4}', _image_count, lambda n: n >= 0)
FOLDER = Kind("FOLDER", "a folder that exists", str, lambda path: Path(path).is_dir())
DEVICE = Kind(
    "DEVICE",
    "auto, cpu, cuda or cuda:N",
    str,
    lambda name: bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", name)),
)
QUANTIZATION = Kind(
    "int8|int4|fp8",
    "int8, int4, fp8, or the checkpoint's own format (awq, gptq, compressed-tensors or modelopt)",
    lambda name: str(name).replace("int8_per_channel_weight_only", "int8"),
    lambda name: bool(
        re.fullmatch(r"int[48]|fp8|(awq|gptq)(_marlin)?|compressed-tensors|modelopt(_\w+)?", name)
    ),
)
KV_CACHE_DTYPE = one_of("auto", "float16", "bfloat16", "fp8", fp8_e4m3="fp8")
HOSTS = Kind(
    "HOST",
    "host names alone, such as images.example.com",
    _names,
    lambda hosts: not any("/" in h or "*" in h or h.count(":") == 1 for h in hosts),
    is_list=True,
)
ORIGINS = Kind(
    "ORIGIN",
    "origins such as https://example.com, or *",
    _names,
    lambda origins: all(origin in ("*", "null") or "://" in origin for origin in origins),
    is_list=True,
)
ROOT_PATH = Kind(
    "PATH",
    "a path such as /vision",
    _root_path,
    lambda path: bool(re.fullmatch(r"(/[^/\\?#%\s]+)*", path)),
)
