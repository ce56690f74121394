"""The model for asynchronous code."""

import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from foveal.config.settings import DEFAULT_MODEL, DEFAULT_PROMPT, Settings
from foveal.errors import ConfigError, UnavailableError
from foveal.llm.arguments import (
    ImageInput,
    Input,
    Messages,
    Schema,
    Tools,
    is_many,
    question_about,
    read_input,
    read_inputs,
    read_messages,
    read_sampling,
    with_schema,
)
from foveal.llm.decisions import Questions, Subject, read_questions, read_request
from foveal.llm.questions import Decision
from foveal.protocol.chat import (
    Chat,
    Detail,
)
from foveal.protocol.openai import pooling
from foveal.protocol.openai.messages import with_extra_fields
from foveal.protocol.outputs import Piece, Ranked, Reply, join
from foveal.protocol.pooling import EmbedRequest, ScoreRequest, Vectors, rank
from foveal.protocol.sampling import Sampling
from foveal.service.core import Service
from foveal.service.trace import Trace
from foveal.utils.validation import integer, present, string


class AsyncModel:
    """A loaded model. Use it in an `async with` block; concurrent calls are batched."""

    def __init__(self, model: str | os.PathLike[str] | Settings = DEFAULT_MODEL) -> None:
        settings = model if isinstance(model, Settings) else Settings(model=os.fspath(model))
        if settings.enable_lora:
            raise ConfigError("enable_lora is for foveal serve; give the adapter as the model.")
        self._service = Service(settings)
        self._is_open = False

    async def __aenter__(self) -> Self:
        await self._service.start()
        self._is_open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_open = False
        await self._service.aclose()

    async def describe(
        self,
        image: ImageInput,
        prompt: str = DEFAULT_PROMPT,
        sampling: Sampling | None = None,
        *,
        detail: Detail = "auto",
        schema: Schema | None = None,
        max_image_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Asks about one image: a path, a link, a file's bytes or a Pillow image."""
        extras = {
            "max_image_tokens": max_image_tokens,
            "chat_template_kwargs": chat_template_kwargs,
        }
        chat = with_extra_fields(question_about(image, prompt, detail), present(extras, ""))
        return await self._reply(with_schema(chat, schema), sampling)

    async def chat(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        schema: Schema | None = None,
        tools: Tools | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        max_image_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Answers OpenAI-style messages. An image's `url` may also be a Path, bytes or an Image."""
        chat = read_messages(
            messages,
            schema,
            tools=tools,
            tool_choice=tool_choice,
            max_image_tokens=max_image_tokens,
            chat_template_kwargs=chat_template_kwargs,
        )
        return await self._reply(chat, sampling)

    async def stream(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        schema: Schema | None = None,
        tools: Tools | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        max_image_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Piece, None]:
        """Answers like `chat`, in pieces. Closing the generator stops the work."""
        chat = read_messages(
            messages,
            schema,
            tools=tools,
            tool_choice=tool_choice,
            max_image_tokens=max_image_tokens,
            chat_template_kwargs=chat_template_kwargs,
        )
        with self._open_service().admit(Trace()) as job:
            await job.start(chat, read_sampling(sampling))
            while pieces := await job.next_pieces():
                for piece in pieces:
                    yield _unpacked(piece)

    async def decide(
        self,
        about: Subject,
        questions: Questions,
        *,
        detail: Detail = "auto",
        max_image_tokens: int | None = None,
    ) -> list[Decision]:
        """Answers questions about an image, a list of them or messages, with probabilities."""
        asked = read_questions(questions)
        request = read_request(about, asked, detail, max_image_tokens)
        with self._open_service().admit(Trace()) as job:
            output = await job.decide(request)
        return [
            one.decide(distribution)
            for one, distribution in zip(asked, output.answers, strict=True)
        ]

    async def embed(
        self,
        inputs: Input | Sequence[Input],
        *,
        input_type: str | None = None,
        instruction: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        max_image_tokens: int | None = None,
    ) -> Vectors:
        """Returns an input's vector, or a row for each of a list. A file is a Path, not a str."""
        options = pooling.PoolingOptions.read(
            {"instruction": instruction, "truncate": truncate, "max_image_tokens": max_image_tokens}
        )
        is_list = is_many(inputs)
        request = EmbedRequest(
            inputs=read_inputs(inputs if is_list else [inputs], "inputs", options),
            input_type=None if input_type is None else string(input_type, "input_type"),
            instruction=options.instruction,
            dimensions=None if dimensions is None else integer(dimensions, "dimensions", 1),
            truncation=options.to_truncation(),
        )
        vectors = await self._pool(request)
        return vectors if is_list else vectors[0]

    async def rerank(
        self,
        query: Input,
        documents: Sequence[Input],
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        truncate: bool = False,
        max_image_tokens: int | None = None,
    ) -> list[Ranked]:
        """Returns the documents' indices and scores, best first."""
        options = pooling.PoolingOptions.read(
            {"instruction": instruction, "truncate": truncate, "max_image_tokens": max_image_tokens}
        )
        num_kept = None if top_n is None else integer(top_n, "top_n", 1)
        request = ScoreRequest(
            queries=(read_input(query, "query", options),),
            documents=read_inputs(documents, "documents", options),
            instruction=options.instruction,
            truncation=options.to_truncation(),
        )
        return rank(await self._pool(request), num_kept)

    async def _pool(self, request: EmbedRequest | ScoreRequest) -> Vectors:
        with self._open_service().admit(Trace()) as job:
            return await job.pool(request)

    async def _reply(self, chat: Chat, sampling: Sampling | None) -> Reply:
        with self._open_service().admit(Trace()) as job:
            pieces = await job.generate(chat, read_sampling(sampling))
        return Reply(join(map(_unpacked, pieces)), job.trace.usage)

    def _open_service(self) -> Service:
        if not self._is_open:
            raise UnavailableError("The model is not open. Use it inside `async with`.")
        return self._service


def _unpacked(piece: Piece) -> Piece:
    """Returns the piece with plain tuples, which callers can compare, hash and copy."""
    logprobs = [replace(logprob, top=tuple(logprob.top)) for logprob in piece.logprobs]
    return replace(piece, logprobs=tuple(logprobs))
