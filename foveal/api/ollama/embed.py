"""POST /api/embed, and the older /api/embeddings, which takes one prompt."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import SkipValidation
from typing_extensions import TypedDict

from foveal.api.ollama import replies
from foveal.api.ollama.requests import OllamaRequest, refuse_misplaced
from foveal.api.wire_format import Endpoint, Json, RequestContext, Route
from foveal.protocol.openai import pooling
from foveal.protocol.openai.pooling import InputObject, PoolingOptions
from foveal.protocol.pooling import EmbedRequest, Vectors
from foveal.protocol.request_model import Checked, Fields
from foveal.utils import validation

_MISPLACED_IMAGES = dict.fromkeys(["image", "images"], 'Send /api/embed the input {"image": DATA}')


@dataclass(frozen=True)
class _Parsed:
    request: EmbedRequest | None  # None only loads or unloads the model
    keep_alive: float | None


class _EmbedOptions(OllamaRequest, PoolingOptions):
    input_type: str | None = None
    dimensions: Annotated[int, Checked(validation.Integer(0))] = 0  # 0 is all

    def to_parsed(self, value: object, param: str) -> _Parsed:
        if value in ("", []):
            return _Parsed(None, self.keep_alive)
        inputs = validation.one_or_many(value, param)
        request = EmbedRequest(
            inputs=tuple(self.with_options(pooling.read_input(*one)) for one in inputs),
            input_type=self.input_type,
            instruction=self.instruction or None,
            dimensions=self.dimensions or None,
            truncation=self.to_truncation(),
        )
        return _Parsed(request, self.keep_alive)


class OllamaEmbedRequest(_EmbedOptions):
    input: SkipValidation[str | list[str | InputObject]] = ""

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        super().prepare(fields)
        refuse_misplaced(fields, {**_MISPLACED_IMAGES, "prompt": "Send it as input"})


class OllamaEmbeddingsRequest(_EmbedOptions):
    prompt: str = ""

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        super().prepare(fields)
        refuse_misplaced(fields, {**_MISPLACED_IMAGES, "input": "Send prompt, or use /api/embed"})


class OllamaEmbeddings(TypedDict):
    model: str
    embeddings: Iterable[list[float]]
    total_duration: int
    load_duration: int
    prompt_eval_count: int


class OllamaEmbedding(TypedDict):
    embedding: list[float]


def _read_inputs(body: Json) -> _Parsed:
    fields = OllamaEmbedRequest.read(body)
    return fields.to_parsed(fields.input, "input")


def _read_prompt(body: Json) -> _Parsed:
    fields = OllamaEmbeddingsRequest.read(body)
    return fields.to_parsed(fields.prompt, "prompt")


async def _embed(context: RequestContext, parsed: _Parsed) -> Vectors:
    replies.apply_keep_alive(context, parsed.keep_alive)
    if parsed.request:
        return await context.handle.pool(parsed.request)
    if context.info.state != "failed":
        context.info.facts.check_task("embed")
    await replies.load_or_unload(context, parsed.keep_alive)
    return np.empty((0, 0), np.float32)


async def _respond_with_many(context: RequestContext, parsed: _Parsed) -> OllamaEmbeddings:
    vectors = await _embed(context, parsed)
    costs = replies.count_costs(context.handle.trace)
    return OllamaEmbeddings(
        model=context.model,
        embeddings=(vector.tolist() for vector in vectors),
        total_duration=costs["total_duration"],
        load_duration=costs["load_duration"],
        prompt_eval_count=costs["prompt_eval_count"],
    )


async def _respond_with_one(context: RequestContext, parsed: _Parsed) -> OllamaEmbedding:
    vectors = await _embed(context, parsed)
    return OllamaEmbedding(embedding=vectors.flatten().tolist())


ROUTE = Route(
    Endpoint("Embed, in Ollama's shape", request=OllamaEmbedRequest, reply=OllamaEmbeddings),
    _read_inputs,
    _respond_with_many,
)
ONE_PROMPT_ROUTE = Route(
    Endpoint("Embed one prompt", request=OllamaEmbeddingsRequest, reply=OllamaEmbedding),
    _read_prompt,
    _respond_with_one,
)
