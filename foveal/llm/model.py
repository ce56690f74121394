"""The model for synchronous code, which runs an AsyncModel in a thread."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Generator, Mapping, Sequence
from typing import Any, Self, TypeVar

from foveal.config.settings import DEFAULT_MODEL, DEFAULT_PROMPT, Settings
from foveal.errors import UnavailableError
from foveal.llm.arguments import (
    ImageInput,
    Input,
    Messages,
    Schema,
    Tools,
)
from foveal.llm.async_model import AsyncModel
from foveal.llm.decisions import Questions, Subject
from foveal.llm.questions import Decision
from foveal.protocol.chat import (
    Detail,
)
from foveal.protocol.outputs import Piece, Ranked, Reply
from foveal.protocol.pooling import Vectors
from foveal.protocol.sampling import Sampling

Result = TypeVar("Result")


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

    def decide(
        self,
        about: Subject,
        questions: Questions,
        *,
        detail: Detail = "auto",
        max_image_tokens: int | None = None,
    ) -> list[Decision]:
        """Answers questions about an image, a list of them or messages, with probabilities."""
        self._check_open()
        return self._wait(
            self._model.decide(about, questions, detail=detail, max_image_tokens=max_image_tokens)
        )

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
