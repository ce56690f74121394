"""Finds the paths and links of pictures in a typed message."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from foveal.cli.batch.inputs import SUFFIXES, is_video_file
from foveal.protocol.chat import is_link

# A word as a terminal writes a dragged-in path: in quotes, or with its spaces escaped.
_WORD = re.compile(r"""(?:'(?:[^']|'\\'')+'|"[^"]+")(?!\w)|(?:\\.|[^\s\\])+""")
_PUNCTUATION = "?!.,;:"


class TypedMessage(NamedTuple):
    text: str
    sources: list[str]
    doubtful: list[str]  # names such as logo.png that are no file here, and so stay in the text


def unquoted(word: str) -> str:
    if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"":
        return word[1:-1].replace("'\\''", "'")
    return re.sub(r"\\(.)", r"\1", word)


def split_message(line: str) -> TypedMessage:
    """Takes the pictures out of a line, and leaves the rest as it was typed."""
    sources = []
    doubtful = []

    def take(found: re.Match[str]) -> str:
        word = found[0].rstrip(_PUNCTUATION)
        source = unquoted(word)
        path = re.split("[?#]", source)[0] if is_link(source) else source
        suffix = os.path.splitext(path)[1].lower()
        if suffix not in SUFFIXES and not is_video_file(Path(os.path.expanduser(path))):
            return found[0]
        if "/" in source or not found.start() or os.path.exists(source):
            sources.append(source if is_link(source) else os.path.expanduser(source))
            return found[0][len(word) :]
        doubtful.append(source)
        return found[0]

    return TypedMessage(_WORD.sub(take, line).strip(), sources, doubtful)
