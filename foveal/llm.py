"""The Python API. It runs the server's own Service, without HTTP."""

import asyncio
import os
import re
import threading
from collections.abc import AsyncGenerator, Awaitable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeGuard, TypeVar

from PIL.Image import Image

from foveal.config.settings import DEFAULT_MODEL, DEFAULT_PROMPT, Settings
from foveal.errors import ConfigError, UnavailableError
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
from foveal.protocol.openai.messages import read_chat, read_detail, with_extra_fields
from foveal.protocol.outputs import Piece, Ranked, Reply, join
from foveal.protocol.pooling import EmbedRequest, ScoreRequest, Vectors, rank
from foveal.protocol.sampling import Sampling
from foveal.service.core import Service
from foveal.service.trace import Trace
from foveal.utils.validation import integer, items, present, string, wrong

Messages = Sequence[Mapping[str, Any]]
ImageInput = str | os.PathLike[str] | bytes | Image
Input = ImageInput | Mapping[str, Any]  # to embed or score. A string is always text.
Schema = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]
Result = TypeVar("Result")


def question_about(image: ImageInput, prompt: str, detail: Detail) -> Chat:
    """Returns a chat about one file. Its path or link is the user's own, so no guard applies."""
    part = _as_part(image, read_detail(detail, "detail"), "image")
    return Chat((Message("user", (part, string(prompt, "prompt"))),))


def _as_part(file: ImageInput, detail: Detail, param: str) -> MediaPart:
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


def _unpacked(piece: Piece) -> Piece:
    """Returns the piece with plain tuples, which callers can compare, hash and copy."""
    logprobs = [replace(logprob, top=tuple(logprob.top)) for logprob in piece.logprobs]
    return replace(piece, logprobs=tuple(logprobs))


def _with_schema(chat: Chat, schema: Schema | None) -> Chat:
    return chat if schema is None else replace(chat, constraint=read_schema(schema, "schema"))


def _read_sampling(sampling: object) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise wrong(sampling, "a foveal.Sampling, as in Sampling(max_tokens=50)", "sampling")
    return sampling or Sampling()


def _read(messages: Messages, schema: Schema | None, **fields: object) -> Chat:
    """Reads the arguments as the fields of a chat request."""
    return _with_schema(read_chat({"messages": messages, **fields}), schema)


def _read_input(value: Input, param: str, options: pooling.PoolingOptions) -> Chat:
    if isinstance(value, os.PathLike | bytes | Image):
        chat = pooling.chat_of([_as_part(value, "auto", param)], param)
    else:
        chat = pooling.read_input(value, param)
    return options.with_options(chat)


def _is_many(value: object) -> TypeGuard[Iterable[object]]:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _read_inputs(values: object, param: str, options: pooling.PoolingOptions) -> tuple[Chat, ...]:
    if _is_many(values):
        values = list(values)  # such as a generator, or a table's column
    inputs = items(values, param)
    if not inputs:
        raise pooling.no_inputs(param)
    return tuple(_read_input(value, value_param, options) for value, value_param in inputs)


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
        return await self._reply(_with_schema(chat, schema), sampling)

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
        chat = _read(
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
        chat = _read(
            messages,
            schema,
            tools=tools,
            tool_choice=tool_choice,
            max_image_tokens=max_image_tokens,
            chat_template_kwargs=chat_template_kwargs,
        )
        with self._open_service().admit(Trace()) as job:
            await job.start(chat, _read_sampling(sampling))
            while pieces := await job.next_pieces():
                for piece in pieces:
                    yield _unpacked(piece)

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
        is_list = _is_many(inputs)
        request = EmbedRequest(
            inputs=_read_inputs(inputs if is_list else [inputs], "inputs", options),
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
            queries=(_read_input(query, "query", options),),
            documents=_read_inputs(documents, "documents", options),
            instruction=options.instruction,
            truncation=options.to_truncation(),
        )
        return rank(await self._pool(request), num_kept)

    async def _pool(self, request: EmbedRequest | ScoreRequest) -> Vectors:
        with self._open_service().admit(Trace()) as job:
            return await job.pool(request)

    async def _reply(self, chat: Chat, sampling: Sampling | None) -> Reply:
        with self._open_service().admit(Trace()) as job:
            pieces = await job.generate(chat, _read_sampling(sampling))
        return Reply(join(map(_unpacked, pieces)), job.trace.usage)

    def _open_service(self) -> Service:
        if not self._is_open:
            raise UnavailableError("The model is not open. Use it inside `async with`.")
        return self._service


class Model:
    """A loaded model for synchronous code.

    It loads at once, and any number of threads may call it.
    """

    def __init__(self, model: str | os.PathLike[str] | Settings = DEFAULT_MODEL) -> None:
        self._model = AsyncModel(model)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="foveal", daemon=True)
        self._thread.start()
        try:
            self._wait(self._model.__aenter__())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def describe(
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
        self._check_open()
        return self._wait(
            self._model.describe(
                image,
                prompt,
                sampling,
                detail=detail,
                schema=schema,
                max_image_tokens=max_image_tokens,
                chat_template_kwargs=chat_template_kwargs,
            )
        )

    def chat(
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
        self._check_open()
        return self._wait(
            self._model.chat(
                messages,
                sampling,
                schema=schema,
                tools=tools,
                tool_choice=tool_choice,
                max_image_tokens=max_image_tokens,
                chat_template_kwargs=chat_template_kwargs,
            )
        )

    def stream(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        schema: Schema | None = None,
        tools: Tools | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        max_image_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Piece, None, None]:
        """Answers like `chat`, in pieces. Closing the generator stops the work."""
        self._check_open()
        pieces = self._model.stream(
            messages,
            sampling,
            schema=schema,
            tools=tools,
            tool_choice=tool_choice,
            max_image_tokens=max_image_tokens,
            chat_template_kwargs=chat_template_kwargs,
        )
        while piece := self._wait(anext(pieces, None)):
            try:
                yield piece
            except GeneratorExit:
                if not self._loop.is_closed():
                    self._wait(pieces.aclose())
                raise
            self._check_open()

    def embed(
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
        self._check_open()
        return self._wait(
            self._model.embed(
                inputs,
                input_type=input_type,
                instruction=instruction,
                dimensions=dimensions,
                truncate=truncate,
                max_image_tokens=max_image_tokens,
            )
        )

    def rerank(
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
        self._check_open()
        return self._wait(
            self._model.rerank(
                query,
                documents,
                top_n=top_n,
                instruction=instruction,
                truncate=truncate,
                max_image_tokens=max_image_tokens,
            )
        )

    def close(self) -> None:
        """Stops the engine. Calls that are still running raise UnavailableError."""
        if not self._loop.is_closed():
            self._wait(self._shut_down())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _shut_down(self) -> None:
        await self._model.__aexit__()
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*other_tasks, return_exceptions=True)
        await self._loop.shutdown_asyncgens()

    def _check_open(self) -> None:
        if self._loop.is_closed():
            raise UnavailableError("The model has been closed.")

    def _wait(self, work: Awaitable[Result]) -> Result:
        async def run() -> Result:
            return await work

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C
