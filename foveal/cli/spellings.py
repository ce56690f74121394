"""Rewrites vLLM's spellings of flags into those that argparse knows."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from foveal.config.files import merged
from foveal.config.kinds import JSON_OBJECT
from foveal.errors import ConfigError

_FLAG = re.compile(r"^--[\w-]+(?==|$)")
_DOTTED = re.compile(r"(--[\w-]+)\.([\w.-]+)(?:=(.*))?", re.DOTALL)


def normalise(words: Sequence[str]) -> list[str]:
    """Returns arguments whose flags have neither underscores nor dotted keys."""
    return join_dotted([_FLAG.sub(lambda flag: flag[0].replace("_", "-"), word) for word in words])


def join_dotted(words: Sequence[str]) -> list[str]:
    """Turns `--flag.key value` into `--flag '{"key": value}'`, joined with any JSON it has."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(words)
    for word in remaining:
        match = _DOTTED.fullmatch(word)
        if not match:
            plain.append(word)
            continue
        name = match[1].replace("_", "-")
        text = next(remaining, None) if match[3] is None else match[3]
        if text is None:
            raise ConfigError(f"{word} needs a value.")
        entry = nested(match[2].split("."), _json_or_text(text))
        objects[name] = merged(objects.get(name, {}), entry)
    for name, entries in objects.items():
        whole = merged(_last_object(plain, name), entries)
        plain.append(f"{name}={json.dumps(whole)}")
    return plain


def nested(keys: Sequence[str], value: object) -> dict[str, Any]:
    """Returns the object that a dotted key stands for: {"a": {"b": value}} for a.b."""
    first, *rest = keys
    return {first: nested(rest, value) if rest else value}


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _last_object(words: list[str], name: str) -> dict[str, Any]:
    """Returns the JSON object that a flag was last given as a whole, or an empty one."""
    text = "{}"
    for word, following in pairwise([*words, ""]):
        if word == name:
            text = following
        elif word.startswith(f"{name}="):
            text = word.removeprefix(f"{name}=")
    return dict(JSON_OBJECT.read(text, name))
