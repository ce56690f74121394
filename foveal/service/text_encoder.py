"""Tokenises a request's texts off the event loop, within limits on their length and memory."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from foveal.errors import RequestError
from foveal.service.context_length import MAX_CONTEXTS_COUNTED, context_exceeded
from foveal.service.workers import WorkerPool

if TYPE_CHECKING:
    from foveal.processors.processor import Processor

Result = TypeVar("Result")

_WINDOW_CHARS = 32_768
_MAX_CHARS_PER_TOKEN = 8  # on average over a long text
_TOKENS_PER_CUT = 64  # the most that cutting a text in two could add to its count
_BYTES_PER_CHAR = 512  # that tokenising takes, in scripts with several tokens to a character


class TextEncoder:
    """Turns prompts, predictions and bad words into token ids."""

    def __init__(self, processor: "Processor", workers: WorkerPool, max_chars: int) -> None:
        self._processor = processor
        self._tokenizer = processor.tokenizer
        self._workers = workers
        self._max_chars = max_chars
        self.remedy = "Send less text"  # for a prompt that is too long
        if processor.pooling:
            self.remedy += ", or set truncate to true"

    def check_length(self, num_chars: int, param: str) -> None:
        if num_chars > self._max_chars:
            raise RequestError(
                f"there are {num_chars:,} characters of text, and this model's maximum context "
                f"length is limited to {self._max_chars:,} of them (--max-text-chars). Send less, "
                "and send images as image_url parts.",
                param=param,
                code="context_length_exceeded",
            )

    async def check_fits(self, text: str, max_model_len: int, param: str) -> None:
        """Raises if a text cannot fit, counting in windows. The whole could take a gigabyte."""
        if len(text) <= _WINDOW_CHARS:
            return
        num_tokens = 0
        for start in range(0, len(text), _WINDOW_CHARS):
            window = text[start : start + _WINDOW_CHARS]
            encode = partial(self._processor.encode, window, add_special_tokens=False)
            num_tokens += len(await self._workers.run(encode)) - _TOKENS_PER_CUT
            if num_tokens > MAX_CONTEXTS_COUNTED * max_model_len:
                break
        if num_tokens > max_model_len:
            raise context_exceeded(
                found=f"the prompt's text has at least {num_tokens:,} tokens",
                max_model_len=max_model_len,
                remedy=self.remedy,
                param=param,
            )

    async def encode_chat(self, text: str) -> list[int]:
        return await self._run(partial(self._processor.encode_chat, text), len(text))

    async def encode_raw(
        self, text: str, add_special_tokens: bool, max_model_len: int | None
    ) -> list[int]:
        """Encodes a prompt that the caller has formatted."""
        text = self._tokenizer.verbatim(text)
        if max_model_len:
            await self.check_fits(text, max_model_len, "prompt")
        return await self._run(partial(self._processor.encode, text, add_special_tokens), len(text))

    async def cut(self, text: str, max_tokens: int, keeps_end: bool) -> tuple[str, int]:
        """Returns a text's first or last `max_tokens`, and their number. It counts in windows."""
        step = -1 if keeps_end else 1
        kept = []
        num_kept = 0
        for start in range(0, len(text), _WINDOW_CHARS):
            stop = start + _WINDOW_CHARS
            window = text[-stop : len(text) - start] if keeps_end else text[start:stop]
            cut = partial(self._tokenizer.cut, window, max_tokens - num_kept, keeps_end)
            part, count = await self._run(cut, len(window))
            kept.append(part)
            num_kept += count
            if part != window:
                break
        return "".join(kept[::step]), num_kept

    async def encode_prediction(self, text: str, max_model_len: int) -> tuple[int, ...]:
        """Encodes what an answer could hold. Special tokens stay so, as a model may write them."""
        self.check_length(len(text), "prediction")
        text = self._tokenizer.verbatim(text[: _MAX_CHARS_PER_TOKEN * max_model_len])
        token_ids = await self._run(partial(self._tokenizer.encode, text), len(text))
        vocab_size = self._processor.vocab_size
        return tuple(token_id for token_id in token_ids if token_id < vocab_size)

    async def encode_bad_words(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Returns each word's tokens, both at the start of a line and after a space."""
        if not words:
            return ()

        def encode() -> tuple[tuple[int, ...], ...]:
            spellings = [space + word.lstrip() for word in words for space in ("", " ")]
            encoded = [self._tokenizer.encode(self._tokenizer.verbatim(text)) for text in spellings]
            return tuple(tuple(token_ids) for token_ids in encoded if token_ids)

        return await self._run(encode, sum(map(len, words)))

    async def _run(self, encode: Callable[[], Result], num_chars: int) -> Result:
        if num_chars <= _WINDOW_CHARS:  # so that it never waits behind images
            return await asyncio.to_thread(encode)
        return await self._workers.run(encode, _BYTES_PER_CHAR * num_chars)
