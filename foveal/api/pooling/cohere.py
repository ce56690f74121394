"""POST /v2/embed and /v1/embed, as Cohere has them."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal

from typing_extensions import TypedDict

from foveal.api.pooling.replies import Encoded, Encoding, encode
from foveal.api.wire_format import Endpoint, Json, RequestContext, Route
from foveal.errors import RequestError
from foveal.protocol.chat import Chat, ImagePart
from foveal.protocol.openai import pooling
from foveal.protocol.openai.pooling import InputObject, PoolingOptions
from foveal.protocol.pooling import EmbedRequest, Truncation
from foveal.protocol.request_model import Checked, Items, with_params
from foveal.utils.validation import Integer


class CohereEmbedRequest(PoolingOptions):
    texts: Items[str] = ()
    images: Items[str] = ()
    inputs: Items[InputObject] = ()
    input_type: str | None = None
    output_dimension: Annotated[int, Checked(Integer(1))] | None = None
    embedding_types: Items[Encoding] = ()
    max_tokens: Annotated[int, Checked(Integer(1))] | None = None

    def to_request(self) -> EmbedRequest:
        return EmbedRequest(
            inputs=tuple(map(self.with_options, self._to_chats())),
            input_type=self.input_type,
            instruction=self.instruction or None,
            dimensions=self.output_dimension,
            dimensions_param="output_dimension",
            truncation=self._find_truncation(),
        )

    def _to_chats(self) -> list[Chat]:
        if sum(map(bool, (self.texts, self.images, self.inputs))) != 1:
            raise RequestError(
                "Exactly one of texts, images and inputs must have items.", code="invalid_value"
            )
        chats = [pooling.to_chat(text, param) for text, param in with_params(self.texts, "texts")]
        for url, param in with_params(self.images, "images"):
            chats.append(pooling.chat_of([ImagePart(url, param=param)], param))
        for one, param in with_params(self.inputs, "inputs"):
            chats.append(pooling.to_chat(one, param))
        return chats

    def _find_truncation(self) -> Truncation | None:
        truncation = self.to_truncation()
        if not self.max_tokens:
            return truncation
        if not truncation and "truncate" in self.model_fields_set:
            raise RequestError("cannot be used with a truncate of NONE.", param="max_tokens")
        return replace(truncation or Truncation(), max_tokens=self.max_tokens, param="max_tokens")


@dataclass(frozen=True)
class _Parsed:
    request: EmbedRequest
    encodings: tuple[Encoding, ...]
    texts: list[str]


class ApiVersion(TypedDict):
    version: str


class BilledUnits(TypedDict):
    input_tokens: int
    image_tokens: int


class Meta(TypedDict):
    api_version: ApiVersion
    billed_units: BilledUnits


class CohereEmbeddings(TypedDict):
    id: str
    response_type: Literal["embeddings_by_type", "embeddings_floats"]
    embeddings: dict[Encoding, Iterable[Encoded]] | Iterable[Encoded]
    texts: list[str]
    meta: Meta


def read_request(body: Json) -> _Parsed:
    fields = CohereEmbedRequest.read(body)
    return _Parsed(fields.to_request(), tuple(fields.embedding_types), list(fields.texts))


async def respond(context: RequestContext, parsed: _Parsed, version: str) -> CohereEmbeddings:
    """Answers with a list for each type. Version 1 has a bare list, if no type was named."""
    vectors = await context.handle.pool(parsed.request)
    by_type: dict[Encoding, Iterable[Encoded]] = {
        encoding: map(partial(encode, encoding=encoding), vectors)
        for encoding in parsed.encodings or ("float",)
    }
    is_bare = version == "1" and not parsed.encodings
    trace = context.handle.trace
    billed_units = BilledUnits(
        input_tokens=trace.prompt_tokens - trace.image_tokens, image_tokens=trace.image_tokens
    )
    return CohereEmbeddings(
        id=f"embd-{uuid.uuid4().hex}",
        response_type="embeddings_floats" if is_bare else "embeddings_by_type",
        embeddings=by_type["float"] if is_bare else by_type,
        texts=parsed.texts,
        meta=Meta(api_version=ApiVersion(version=version), billed_units=billed_units),
    )


_ENDPOINT = Endpoint("Embed, in Cohere's shape", request=CohereEmbedRequest, reply=CohereEmbeddings)
V1_ROUTE = Route(_ENDPOINT, read_request, partial(respond, version="1"))
V2_ROUTE = Route(_ENDPOINT, read_request, partial(respond, version="2"))
