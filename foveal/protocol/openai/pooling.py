"""The models of what is embedded or scored, in each of the shapes that other servers take."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from foveal.errors import RequestError
from foveal.protocol.chat import (
    Chat,
    DocumentPart,
    ImagePart,
    Message,
    Part,
    VideoPart,
)
from foveal.protocol.openai.messages import ChatMessage, PromptOptions
from foveal.protocol.openai.parts import ChatPart, Source
from foveal.protocol.pooling import Truncation
from foveal.protocol.request_model import (
    ByKind,
    Checked,
    Fields,
    Items,
    RequestModel,
    Unsupported,
    with_params,
)
from foveal.utils import validation

_DATA_URL = re.compile(r"data:(image/|video/|application/pdf)[\w.+-]{0,40};base64,", re.IGNORECASE)
_AUDIO_FIELDS = ("audio", "input_audio", "audio_url")


class InputObject(RequestModel):
    """An input that is not plain text: llama.cpp's `content`, or SGLang's and Jina's fields."""

    content: Annotated[str | Items[ChatPart], ByKind("a string or a list of parts")] = ()
    video: Source | None = None
    image: Source | None = None
    pdf: Source | None = None
    text: str | None = None

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        """Refuses any other field, since the caller could not see that a vector had lost it."""
        unknown = [name for name in fields if name not in cls.model_fields]
        if not unknown:
            return
        if unknown[0] in _AUDIO_FIELDS:
            message = "audio is not supported. Send text, images, documents or videos."
        else:
            message = 'is not supported here. Send text, image, pdf, video or {"content": [parts]}.'
        raise RequestError(message, param=str(unknown[0])[:40], code="unsupported_parameter")

    def to_parts(self, param: str) -> list[Part]:
        """Returns the parts. The separate fields' media come before their text, as in SGLang."""
        parts = _to_parts(self.content, f"{param}.content")
        if self.video is not None:
            parts.append(VideoPart(self.video, param=f"{param}.video"))
        if self.image is not None:
            parts.append(ImagePart(self.image, param=f"{param}.image"))
        if self.pdf is not None:
            parts.append(DocumentPart(self.pdf, param=f"{param}.pdf"))
        if self.text is not None:
            parts.append(self.text)
        return parts


# SGLang's reranker takes a bare list of parts.
Input = Annotated[
    str | InputObject | Items[ChatPart], ByKind("a string, an object or a list of parts")
]


def _to_parts(value: Input, param: str) -> list[Part]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, InputObject):
        return value.to_parts(param)
    return [
        part if isinstance(part, str) else part.to_part(part_param)
        for part, part_param in with_params(value, param)
    ]


def to_chat(value: Input, param: str) -> Chat:
    """Returns an input as a chat of one message."""
    if isinstance(value, str) and _DATA_URL.match(value):
        raise RequestError(
            'is a data URL, and a string is taken as text. Send it as {"image": URL}, or under '
            "pdf or video.",
            param=param,
            code="invalid_value",
        )
    if isinstance(value, list) and any(isinstance(part, str) for part in value):
        raise RequestError(
            "is a list of texts inside a list. Send them as one string, or each as its own input.",
            param=param,
            code="invalid_value",
        )
    parts = _to_parts(value, param)
    if not parts:
        raise RequestError(
            "has nothing in it. Send text, image, video, pdf or content.",
            param=param,
            code="invalid_value",
        )
    return chat_of(parts, param)


def chat_of(parts: list[Part], param: str) -> Chat:
    return Chat((Message("user", tuple(part for part in parts if part != ""), param),), param=param)


class _InputHolder(RequestModel):
    value: Input


def read_input(value: object, param: str) -> Chat:
    """Validates an input that is in no model's field, and returns its chat."""
    try:
        holder = _InputHolder.read({"value": value})
    except RequestError as error:
        place = param + (error.param or "").removeprefix("value")
        raise RequestError(error.reason, param=place, code=error.code) from None
    return to_chat(holder.value, param)


def read_conversation(value: object, param: str) -> Chat:
    """Validates a list of messages, and returns its chat."""
    messages = tuple(
        ChatMessage.read(message, message_param).to_message(message_param)
        for message, message_param in validation.items(value, param)
    )
    if not messages:
        raise no_inputs(param)
    return Chat(messages, param=param)


def is_conversation(value: object) -> bool:
    return isinstance(value, list) and bool(value) and _is_message(value[0])


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value


def no_inputs(param: str) -> RequestError:
    return RequestError("is empty. Send at least one.", param=param, code="invalid_value")


def _read_truncate(value: object, param: str) -> bool | str:
    if isinstance(value, bool):
        return value
    side = value.upper() if isinstance(value, str) else value
    choice = validation.choice(side, ("NONE", "START", "END"), param)
    return False if choice == "NONE" else choice


class PoolingOptions(PromptOptions):
    """The fields that every request to embed or score may have."""

    unsupported: ClassVar[Unsupported] = {
        "chat_template": (),
        "padding": (False, "do_not_pad"),
        "priority": (0,),
        "reasoning_effort": (),
    }

    model: str | None = None
    instruction: str | None = None
    truncate_prompt_tokens: Annotated[int, Checked(validation.Integer(-1))] | None = None
    truncation_side: Literal["left", "right"] | None = None
    truncate: Annotated[bool | str, Checked(_read_truncate)] = False

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        if "instruct" in fields:  # SGLang's name
            fields.setdefault("instruction", fields["instruct"])

    def to_truncation(self) -> Truncation | None:
        """Reads vLLM's fields, Jina's `truncate` of true, and Cohere's of START or END."""
        max_tokens = self.truncate_prompt_tokens
        if max_tokens == 0:
            raise RequestError("must be 1 or more, or -1.", param="truncate_prompt_tokens")
        if max_tokens is None and not self.truncate:
            return None
        keeps_end = self.truncate == "START" or self.truncation_side == "left"
        return Truncation(None if max_tokens == -1 else max_tokens, keeps_end)
