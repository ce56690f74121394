"""Reads the Python API's arguments into the neutral types."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

from PIL.Image import Image

from foveal.mm import formats
from foveal.protocol.chat import (
    Chat,
    Detail,
    DocumentPart,
    ImageSource,
    MediaPart,
    Message,
    VideoPart,
    is_link,
)
from foveal.protocol.constraint import read_schema
from foveal.protocol.openai import pooling
from foveal.protocol.openai.messages import read_chat, read_detail
from foveal.protocol.sampling import Sampling
from foveal.utils.validation import items, string, wrong

Messages = Sequence[Mapping[str, Any]]
ImageInput = str | os.PathLike[str] | bytes | Image
Input = ImageInput | Mapping[str, Any]  # to embed or score. A string is always text.
Schema = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]


def question_about(image: ImageInput, prompt: str, detail: Detail) -> Chat:
    """Returns a chat about one file. Its path or link is the user's own, so no guard applies."""
    part = as_part(image, read_detail(detail, "detail"), "image")
    return Chat((Message("user", (part, string(prompt, "prompt"))),))


def as_part(file: ImageInput, detail: Detail, param: str) -> MediaPart:
    source = _as_source(file)
    name = str(source) if isinstance(source, Path) else param
    part_type = VideoPart if _is_video(source) else DocumentPart
    return part_type(source, detail=detail, param=name[:200], trusted=True)


def _as_source(image: ImageInput) -> ImageSource:
    if isinstance(image, bytes | Image):
        return image
    if isinstance(image, str) and is_link(image):
        return image
    return Path(image).expanduser()


def _is_video(source: ImageSource) -> bool:
    if isinstance(source, bytes):
        return formats.is_video(source)
    if isinstance(source, str) and source[:5].lower() == "data:":
        return source[5:11].lower() == "video/"
    name = re.split("[?#]", source)[0] if isinstance(source, str) else str(source)
    return Path(name).suffix.lower() in formats.VIDEO_SUFFIXES


def with_schema(chat: Chat, schema: Schema | None) -> Chat:
    return chat if schema is None else replace(chat, constraint=read_schema(schema, "schema"))


def read_sampling(sampling: object) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise wrong(sampling, "a foveal.Sampling, as in Sampling(max_tokens=50)", "sampling")
    return sampling or Sampling()


def read_messages(messages: Messages, schema: Schema | None, **fields: object) -> Chat:
    """Reads the arguments as the fields of a chat request."""
    return with_schema(read_chat({"messages": messages, **fields}), schema)


def read_input(value: Input, param: str, options: pooling.PoolingOptions) -> Chat:
    if isinstance(value, os.PathLike | bytes | Image):
        chat = pooling.chat_of([as_part(value, "auto", param)], param)
    else:
        chat = pooling.read_input(value, param)
    return options.with_options(chat)


def is_many(value: object) -> TypeGuard[Iterable[object]]:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def read_inputs(values: object, param: str, options: pooling.PoolingOptions) -> tuple[Chat, ...]:
    if is_many(values):
        values = list(values)  # such as a generator, or a table's column
    inputs = items(values, param)
    if not inputs:
        raise pooling.no_inputs(param)
    return tuple(read_input(value, value_param, options) for value, value_param in inputs)
