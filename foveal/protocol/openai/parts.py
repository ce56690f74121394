"""The models of the parts of a chat message's content."""

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, SkipValidation

from foveal.errors import RequestError
from foveal.protocol.chat import Detail, DocumentPart, ImagePart, ImageSource, Part, VideoPart
from foveal.protocol.request_model import ByField, ByKind, Checked, Fields, RequestModel
from foveal.utils import validation

DetailName = Literal["auto", "low", "high", "original"]

_DETAILS: dict[str, Detail] = {"auto": "auto", "low": "low", "high": "high", "original": "high"}


def read_detail(value: object, param: str) -> Detail:
    if value is None:
        return "auto"
    return _DETAILS[validation.choice(value, get_args(DetailName), param)]


def no_stored_files(param: str) -> RequestError:
    return RequestError(
        "no files are stored here. Send the file itself, as file_data.",
        param=param,
        code="unsupported_parameter",
    )


def _check_source(value: object, param: str) -> ImageSource:
    if not isinstance(value, ImageSource):  # Python's callers may pass bytes, a path or an image
        raise validation.wrong(value, "a link or a data URL", param)
    return value


Source = Annotated[ImageSource, Checked(_check_source, json_type=str)]


class MediaUrl(RequestModel):
    url: Source
    detail: DetailName | None = None


def _as_object(url: object) -> object:
    return url if isinstance(url, Mapping) else {"url": url}


UrlOrObject = Annotated[
    MediaUrl, BeforeValidator(_as_object, json_schema_input_type=str | MediaUrl)
]


class File(RequestModel):
    """A document, as a data URL or a link."""

    # Only the first of these that is sent is read.
    file_data: SkipValidation[str | None] = None
    file_url: SkipValidation[str | None] = None
    file_id: SkipValidation[str | None] = None
    detail: DetailName = "auto"

    def to_part(self, param: str) -> Part:
        source = self.file_url if self.file_data is None else self.file_data
        if source is None and self.file_id is not None:
            raise no_stored_files(f"{param}.file_id")
        if not isinstance(source, ImageSource):
            raise validation.wrong(source, "a data URL", f"{param}.file_data")
        return DocumentPart(source, _DETAILS[self.detail], param)


class _ChatPart(RequestModel):
    @classmethod
    def prepare(cls, fields: Fields) -> None:
        """Refuses the content of another type of part, which would be lost."""
        kind = fields["type"]
        for name in ("text", "image_url", "video_url", "file"):
            if name != kind and fields.get(name):
                raise RequestError(f"has {name} in a {kind} part. Send two parts.")


class ChatText(_ChatPart):
    type: Literal["text"]
    text: str

    def to_part(self, param: str) -> Part:
        return self.text


class ChatImage(_ChatPart):
    type: Literal["image_url"]
    image_url: UrlOrObject
    detail: SkipValidation[DetailName | None] = None  # some clients put it beside the URL's object

    def to_part(self, param: str) -> Part:
        param = f"{param}.image_url"
        detail = read_detail(self.image_url.detail or self.detail, f"{param}.detail")
        return ImagePart(self.image_url.url, detail, param)


class ChatVideo(_ChatPart):
    type: Literal["video_url"]
    video_url: UrlOrObject
    detail: SkipValidation[DetailName | None] = None

    def to_part(self, param: str) -> Part:
        param = f"{param}.video_url"
        detail = read_detail(self.video_url.detail or self.detail, f"{param}.detail")
        return VideoPart(self.video_url.url, detail, param)


class ChatFile(_ChatPart):
    type: Literal["file"]
    file: File

    def to_part(self, param: str) -> Part:
        return self.file.to_part(f"{param}.file")


class ChatRefusal(_ChatPart):
    type: Literal["refusal"]
    refusal: str

    def to_part(self, param: str) -> Part:
        return self.refusal


_TypedPart = Annotated[ChatText | ChatImage | ChatVideo | ChatFile | ChatRefusal, ByField()]
ChatPart = Annotated[str | _TypedPart, ByKind("an object")]
