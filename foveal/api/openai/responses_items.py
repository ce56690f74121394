"""The models of the items in a Responses request's `input`, and of their parts."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator

from foveal.api.openai.conversations import reference
from foveal.api.openai.responses_tools import INPUT, qualify
from foveal.api.paragraphs import as_paragraphs, join_paragraphs
from foveal.errors import RequestError
from foveal.protocol.chat import ImagePart, Message, Part, ToolCall, VideoPart
from foveal.protocol.openai.parts import DetailName, File, no_stored_files, read_detail
from foveal.protocol.openai.tools import Arguments, decode_arguments
from foveal.protocol.request_model import (
    ByField,
    ByKind,
    Checked,
    Fields,
    Items,
    RequestModel,
    with_params,
)
from foveal.utils import validation

_CONTENT_FIELDS = (
    "content",
    "output",
    "text",
    "image",
    "images",
    "image_url",
    "input_image",
    "file",
    "file_data",
    "file_url",
    "file_id",
)


def _refuse_unread_content(fields: Fields, read_names: Collection[str]) -> None:
    """Refuses content in a field that is not read, where an image would otherwise be lost."""
    for name in _CONTENT_FIELDS:
        if name not in read_names and fields.get(name):
            raise RequestError(
                "is not read here. Send it as a part of its own, in a message's content.",
                param=name,
            )


class _ItemOrPart(RequestModel):
    content_fields: ClassVar[tuple[str, ...]] = ()  # those that it reads

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        _refuse_unread_content(fields, cls.content_fields)


class InputText(_ItemOrPart):
    content_fields = ("text",)

    type: Literal["input_text", "output_text"]
    text: str

    def to_part(self, param: str) -> Part:
        return self.text


class InputRefusal(_ItemOrPart):
    content_fields = ("text",)

    type: Literal["refusal"]
    refusal: str

    def to_part(self, param: str) -> Part:
        return self.refusal


class InputImage(_ItemOrPart):
    content_fields = ("image_url", "file_id")

    type: Literal["input_image"]
    image_url: str
    detail: DetailName = "auto"

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        super().prepare(fields)
        if "file_id" in fields and "image_url" not in fields:
            raise no_stored_files("file_id")

    def to_part(self, param: str) -> Part:
        detail = read_detail(self.detail, f"{param}.detail")
        return ImagePart(self.image_url, detail, f"{param}.image_url")


class InputVideo(_ItemOrPart):
    type: Literal["input_video"]  # foveal's own
    video_url: str
    detail: DetailName = "auto"

    def to_part(self, param: str) -> Part:
        detail = read_detail(self.detail, f"{param}.detail")
        return VideoPart(self.video_url, detail, f"{param}.video_url")


class InputJson(_ItemOrPart):
    """A part whose object or list is shown to the model as JSON text."""

    type: Literal["input_json"]
    data: Annotated[str, Checked(validation.json_text, json_type=dict[str, object] | list[object])]

    def to_part(self, param: str) -> Part:
        return self.data


class InputFile(File):
    type: Literal["input_file"]

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        source_name = "file_data" if "file_data" in fields else "file_url"
        _refuse_unread_content(fields, [source_name, "file_id"])


InputPart = Annotated[
    InputText | InputRefusal | InputImage | InputVideo | InputJson | InputFile, ByField()
]
InputContent = Annotated[str | Items[InputPart], ByKind("a string or a list of parts")]


def to_parts(content: str | Sequence[InputPart], param: str) -> tuple[Part, ...]:
    if isinstance(content, str):
        return (content,) if content else ()
    parts = (part.to_part(part_param) for part, part_param in with_params(content, param))
    return tuple(part for part in parts if part != "")


class MessageItem(_ItemOrPart):
    content_fields = ("content",)

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: InputContent

    def to_message(self, param: str) -> Message:
        role = "system" if self.role == "developer" else self.role
        return Message(role, to_parts(self.content, f"{param}.content"), param)


class FunctionCallItem(_ItemOrPart):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Arguments = None

    def to_message(self, param: str) -> Message:
        arguments = decode_arguments(self.arguments, f"{param}.arguments")
        call = ToolCall(self.call_id, qualify(self.name, self.namespace), arguments)
        return Message("assistant", (), param, tool_calls=(call,))


class CustomCallItem(_ItemOrPart):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def to_message(self, param: str) -> Message:
        call = ToolCall(self.call_id, qualify(self.name, self.namespace), {INPUT: self.input})
        return Message("assistant", (), param, tool_calls=(call,))


class FunctionOutputItem(_ItemOrPart):
    content_fields = ("output",)

    type: Literal["function_call_output", "custom_tool_call_output"]
    output: InputContent
    call_id: str

    def to_message(self, param: str) -> Message:
        parts = as_paragraphs(to_parts(self.output, f"{param}.output"))
        return Message("tool", parts, param, extras={"tool_call_id": self.call_id})


class Thought(_ItemOrPart):
    content_fields = ("text",)

    text: str


class ReasoningItem(_ItemOrPart):
    content_fields = ("content",)

    type: Literal["reasoning"]
    content: Items[Thought] = ()
    summary: Items[Thought] = ()

    def to_message(self, param: str) -> Message:
        whole = join_paragraphs(thought.text for thought in self.content)
        summary = join_paragraphs(thought.text for thought in self.summary)
        return Message("assistant", (), param, extras={"reasoning_content": whole or summary})


class ItemReference(_ItemOrPart):
    type: Literal["item_reference"] = "item_reference"
    id: str

    def to_message(self, param: str) -> Message:
        return reference(self.id, param)


def _type_bare_reference(item: object) -> object:
    """Gives its type to an item that has only an id. Any other without a type is a message."""
    if isinstance(item, Mapping) and validation.present(item, "").keys() == {"id"}:
        return {"type": "item_reference", "id": item["id"]}
    return item


InputItem = Annotated[
    MessageItem
    | FunctionCallItem
    | CustomCallItem
    | FunctionOutputItem
    | ReasoningItem
    | ItemReference,
    ByField(default="message"),
    BeforeValidator(_type_bare_reference),
]
