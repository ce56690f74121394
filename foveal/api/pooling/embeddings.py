"""POST /v1/embeddings: OpenAI's request, with the ways in which other servers add images to it."""

import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import SkipValidation
from typing_extensions import TypedDict

from foveal.api.pooling.replies import Encoded, Encoding, PoolingUsage, encode, usage_of
from foveal.api.wire_format import Endpoint, Json, RequestContext, Route
from foveal.errors import RequestError
from foveal.protocol.chat import Chat, ImagePart
from foveal.protocol.completion import RawPrompts
from foveal.protocol.openai import pooling
from foveal.protocol.openai.messages import ChatMessage, EndingOptions
from foveal.protocol.openai.pooling import InputObject, PoolingOptions
from foveal.protocol.pooling import EmbedRequest
from foveal.protocol.request_model import Checked, Fields, Unsupported
from foveal.utils import validation

_Conversation = list[ChatMessage]
_OneInput = str | list[int] | InputObject | _Conversation
_OTHER_NAMES = {  # Jina's, Voyage's, sentence-transformers', and vLLM's older one
    "output_dimension": "dimensions",
    "prompt_name": "input_type",
    "embedding_type": "encoding_format",
    "normalized": "use_activation",
    "normalize": "use_activation",
}


class EmbeddingRequest(PoolingOptions, EndingOptions):
    unsupported: ClassVar[Unsupported] = {
        **PoolingOptions.unsupported,
        "image": (),
        "images": ([],),
        "output_dtype": ("float",),
        "late_chunking": (False,),
        "return_multivector": (False,),
        "tools": ([],),
    }

    # The first item of each tells one input from a list of them, so they are read by hand.
    input: SkipValidation[_OneInput | list[_OneInput] | None] = None
    messages: SkipValidation[_Conversation | list[_Conversation] | None] = None
    modality: Literal["text", "image"] = "text"  # Infinity's, for which strings are links
    input_type: str | None = None
    task: str | None = None
    add_special_tokens: bool = True

    dimensions: Annotated[int, Checked(validation.Integer(1))] | None = None
    use_activation: bool | None = None
    encoding_format: Encoding = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        super().prepare(fields)
        for other_name, name in _OTHER_NAMES.items():
            if other_name in fields:
                fields.setdefault(name, fields[other_name])

    def to_request(self) -> EmbedRequest:
        prompts = [name for name in ("input_type", "task", "instruction") if getattr(self, name)]
        if len(prompts) > 1:
            raise RequestError(f"cannot be used with {prompts[0]}. Send one.", param=prompts[1])
        inputs = [self._read_one(value, param) for value, param in self._list_inputs()]
        has_ids = any(isinstance(source, RawPrompts) for source in inputs)
        if has_ids and prompts:
            raise RequestError("cannot be added to token ids. Send text.", param=prompts[0])
        return EmbedRequest(
            inputs=tuple(inputs),
            input_type=self.input_type or self.task or None,
            input_type_param="task" if self.task else "input_type",
            instruction=self.instruction or None,
            keeps_endings=self.continue_final_message or self.add_generation_prompt is not None,
            dimensions=self.dimensions,
            normalize=self.use_activation,
            truncation=self.to_truncation(),
        )

    def base64_dtype(self) -> str:
        order = ">" if self.endianness == "big" else "<"
        return order + ("f2" if self.embed_dtype == "float16" else "f4")

    def _list_inputs(self) -> list[tuple[object, str]]:
        if self.messages is not None and self.input is not None:
            raise RequestError("cannot be used with input. Send one of them.", param="messages")
        param = "input" if self.messages is None else "messages"
        value: object = getattr(self, param)
        if value == []:
            raise pooling.no_inputs(param)
        if not isinstance(value, list) or pooling.is_conversation(value) or _is_ids(value):
            return [(value, param)]
        return validation.items(value, param)

    def _read_one(self, value: object, param: str) -> Chat | RawPrompts:
        if self.messages is not None or pooling.is_conversation(value):
            chat = pooling.read_conversation(value, param)
        elif isinstance(value, list) and _is_ids(value):
            token_ids = tuple(validation.integer(token_id, param, 0) for token_id in value)
            return RawPrompts((token_ids,), self.add_special_tokens, self.cache_salt, param=param)
        elif isinstance(value, str) and self.modality == "image":
            chat = pooling.chat_of([ImagePart(value, param=param)], param)
        else:
            chat = pooling.read_input(value, param)
        if not self.add_special_tokens:
            raise RequestError(
                "can be false only for token ids, as the model expects its special tokens.",
                param="add_special_tokens",
                code="unsupported_parameter",
            )
        return self.with_options(self.with_ending(chat))


def _is_ids(values: list[object]) -> bool:
    return bool(values) and isinstance(values[0], int | float)


@dataclass(frozen=True)
class _Parsed:
    request: EmbedRequest
    encoding: Encoding
    base64_dtype: str


class Embedding(TypedDict):
    index: int
    object: Literal["embedding"]
    embedding: Encoded


class EmbeddingList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: Iterable[Embedding]
    usage: PoolingUsage


def read_request(body: Json) -> _Parsed:
    fields = EmbeddingRequest.read(body)
    return _Parsed(fields.to_request(), fields.encoding_format, fields.base64_dtype())


async def respond(context: RequestContext, parsed: _Parsed) -> EmbeddingList:
    vectors = await context.handle.pool(parsed.request)
    encoded = (encode(vector, parsed.encoding, parsed.base64_dtype) for vector in vectors)
    return EmbeddingList(
        id=f"embd-{uuid.uuid4().hex}",
        object="list",
        created=int(time.time()),
        model=context.model,
        data=(
            Embedding(index=index, object="embedding", embedding=embedding)
            for index, embedding in enumerate(encoded)
        ),
        usage=usage_of(context.handle.trace),
    )


ROUTE = Route(
    Endpoint("Embed texts, images and videos", request=EmbeddingRequest, reply=EmbeddingList),
    read_request,
    respond,
)
