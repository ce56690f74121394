"""Reads settings from FOVEAL_* variables, and for a server from those of vLLM's that matter."""

import json
import os
from dataclasses import Field, replace
from typing import Any

from foveal.config.kinds import COUNT, SECONDS, SWITCH, Kind, is_json_list
from foveal.config.settings import variable
from foveal.errors import ConfigError

_MEBIBYTES = replace(COUNT, convert=lambda text: int(text) * 2**20)
_ADAPTER_REMEDY = "use --lora-modules, or load adapters from --allowed-lora-path"
_FIXED_LIMIT = "foveal's own limit is fixed, so unset it"
_QUEUE_LIMIT = "use --max-image-bytes and --max-queued-bytes"

# Each of vLLM's variables that stands for a setting, with that setting's name and its own kind.
VLLM_HONOURED: dict[str, tuple[str, Kind]] = {
    "VLLM_API_KEY": ("api_key", Kind("KEY", "some text", str)),
    "VLLM_IMAGE_FETCH_TIMEOUT": ("media_timeout", SECONDS),
    "VLLM_VIDEO_FETCH_TIMEOUT": ("media_timeout", SECONDS),
    "VLLM_MAX_IMAGE_PIXELS": ("max_image_pixels", COUNT),
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": ("max_image_bytes", _MEBIBYTES),
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": ("max_body_bytes", COUNT),
}
VLLM_STORE_SWITCH = "VLLM_ENABLE_RESPONSES_API_STORE"
VLLM_LORA_SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_ON = ("1", "true")
_OFF = ("0", "false")
# Those that would change answers or access, each with the values that do not, and a remedy.
VLLM_REFUSED: dict[str, tuple[tuple[str, ...], str]] = {
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": (
        _ON,
        "unset it, as each redirect is checked against --allowed-media-domains and for a "
        "private address",
    ),
    "VLLM_MEDIA_CONNECTOR": (("http",), "unset it, and send links or data URLs"),
    "VLLM_VIDEO_LOADER_BACKEND": (("opencv",), "set the sampling with --media-io-kwargs"),
    "VLLM_USE_MODELSCOPE": (_OFF, "download the model, and give its folder as MODEL"),
    "VLLM_MODEL_REDIRECT_PATH": ((), "give the folder as MODEL, with --served-model-name"),
    "VLLM_SKIP_MODEL_NAME_VALIDATION": (_OFF, "list the names in --served-model-name"),
    "VLLM_BATCH_INVARIANT": (_OFF, "unset it, or answer one at a time with --max-num-seqs 1"),
    "VLLM_ENFORCE_STRICT_TOOL_CALLING": (_ON, "unset it, and send tools that are not strict"),
    "VLLM_PLUGINS": ((), "foveal runs no plug-in, so unset it"),
    "VLLM_LORA_RESOLVER_CACHE_DIR": ((), _ADAPTER_REMEDY),
    "VLLM_LORA_RESOLVER_HF_REPO_LIST": ((), _ADAPTER_REMEDY),
    "VLLM_MAX_N_SEQUENCES": (("128",), _FIXED_LIMIT),
    "VLLM_MAX_COMPLETION_PROMPTS": (("1024",), _FIXED_LIMIT),
    "VLLM_MAX_STOP_STRINGS": (("64",), _FIXED_LIMIT),
    "VLLM_MAX_NUM_BAD_WORDS": (("1000",), _FIXED_LIMIT),
    "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS": ((), _FIXED_LIMIT),
    "VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB": ((), _QUEUE_LIMIT),
    "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES": ((), "use --max-preprocess-bytes"),
}


def read_variable(setting: Field[Any]) -> str | list[str] | None:
    """Returns what a setting's FOVEAL_* variable holds, or None if that is unset or empty."""
    name = variable(setting.name)
    text = os.environ.get(name)
    if not text:
        return None
    kind: Kind = setting.metadata["kind"]
    value = split_list(text, name) if kind.takes_several else text
    kind.read(value, name)  # so that an error names the variable
    return value


def split_list(text: str, name: str) -> list[str]:
    """Splits a variable at its commas. Items that have commas are given as a list in JSON."""
    # The errors leave the text out, since it may be keys.
    try:
        items = json.loads(text) if is_json_list(text) else text.split(",")
    except ValueError:
        raise ConfigError(f"{name} is not valid JSON; separate its items by commas.") from None
    stripped = [str(item).strip() for item in items]
    if not any(stripped):
        raise ConfigError(f"{name} lists nothing; give it an item, or unset it.")
    return [item for item in stripped if item]


def read_vllm_variables() -> dict[str, Any]:
    """Returns the settings that vLLM's variables stand for, and raises if one cannot be met."""
    for name, (neutral_values, remedy) in VLLM_REFUSED.items():
        text = os.environ.get(name, "").strip().lower()
        if text and text not in neutral_values:
            raise ConfigError(f"{name} is not supported; {remedy}.")
    settings: dict[str, Any] = {}
    for name, (setting, kind) in VLLM_HONOURED.items():
        if os.environ.get(name):
            value = kind.read(os.environ[name], name)
            # Images and videos have one deadline here, so the longer is taken.
            settings[setting] = max(value, settings.get(setting, value))
    if not SWITCH.read(os.environ.get(VLLM_STORE_SWITCH) or True, VLLM_STORE_SWITCH):
        settings["response_store_bytes"] = 0
    return settings


def check_lora_switch(allowed_lora_path: str | None) -> None:
    """Refuses vLLM's switch for loading adapters at run time, unless their folder is named too."""
    is_on = SWITCH.read(os.environ.get(VLLM_LORA_SWITCH) or False, VLLM_LORA_SWITCH)
    if is_on and not allowed_lora_path:
        raise ConfigError(
            f"{VLLM_LORA_SWITCH} would let a request read any folder; name the one for adapters "
            "in --allowed-lora-path."
        )


def idle_vllm_variables() -> list[str]:
    """Returns the names of the other VLLM_* variables that are set. They tune vLLM's machinery."""
    known = {*VLLM_HONOURED, *VLLM_REFUSED, VLLM_STORE_SWITCH, VLLM_LORA_SWITCH}
    return sorted(name for name in os.environ if name.startswith("VLLM_") and name not in known)
