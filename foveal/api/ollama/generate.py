"""POST /api/generate: one prompt, in the model's template unless it is `raw`."""

from functools import partial
from typing import ClassVar, NotRequired

from foveal.api.ollama import replies
from foveal.api.ollama.requests import (
    USE_NUM_PREDICT,
    GenerationRequest,
    ParsedRequest,
    refuse_misplaced,
    to_parts,
)
from foveal.api.wire_format import Body, Endpoint, Json, Route
from foveal.errors import RequestError
from foveal.protocol.chat import Chat, Message
from foveal.protocol.completion import RawPrompts
from foveal.protocol.outputs import Piece
from foveal.protocol.request_model import Fields, Items, Unsupported
from foveal.service.backend import Source

_MISPLACED = {
    **USE_NUM_PREDICT,
    **dict.fromkeys(["image", "image_url"], "Put it in images"),
    **dict.fromkeys(["messages", "tools"], "Use /api/chat"),
}


class OllamaGenerateRequest(GenerationRequest):
    unsupported: ClassVar[Unsupported] = {
        "context": ([],),
        "suffix": ("",),
        "template": ("",),
        # These are for models that draw.
        "width": (0,),
        "height": (0,),
        "steps": (0,),
    }

    prompt: str = ""
    system: str = ""
    images: Items[str] = ()
    raw: bool = False

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        refuse_misplaced(fields, _MISPLACED)

    def to_source(self) -> Source | None:
        if not (self.prompt or self.images):
            return None
        return self._to_raw_prompt() if self.raw else self._to_chat()

    def _to_chat(self) -> Chat:
        messages = [Message("user", to_parts(self.images, self.prompt, "images"), "prompt")]
        if self.system:
            messages.insert(0, Message("system", (self.system,), "system"))
        return self.finish_chat(Chat(tuple(messages), param="prompt"))

    def _to_raw_prompt(self) -> RawPrompts:
        needs_template = {
            "system": self.system,
            "images": self.images,
            "think": self.think not in (None, "none"),
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        sent = [name for name, value in needs_template.items() if value]
        if sent:
            raise RequestError("cannot be used with raw. Leave one of them out.", param=sent[0])
        return RawPrompts((self.prompt,), cache_salt=self.cache_salt, constraint=self.format)


def read_request(body: Json) -> ParsedRequest:
    request = OllamaGenerateRequest.read(body)
    return request.to_parsed(request.to_source())


class OllamaGenerateReply(replies.OllamaReply):
    response: str
    thinking: NotRequired[str]


def _to_fields(piece: Piece) -> Body:
    fields = {"response": piece.text}
    if piece.reasoning:
        fields["thinking"] = piece.reasoning
    return fields


ROUTE = Route(
    Endpoint(
        "Ollama's answer to one prompt",
        request=OllamaGenerateRequest,
        reply=OllamaGenerateReply,
        can_stream=True,
    ),
    read_request,
    partial(replies.respond, to_fields=_to_fields),
)
