"""Turns a chat into a checked Prompt. A caller's mistakes in text or images are found here."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, TypeVar

from foveal.config.checkpoint import Checkpoint
from foveal.config.quantization import read_quantization
from foveal.config.settings import Settings
from foveal.errors import ConfigError, RequestError
from foveal.mm.fetch import Charge
from foveal.mm.sources import Sources
from foveal.protocol.chat import Chat, ImagePart, MediaFile, Part
from foveal.protocol.completion import RawPrompts
from foveal.protocol.outputs import Tokenized
from foveal.protocol.prompt import PreparedImage, Prompt
from foveal.service.image_loader import ImageLoader
from foveal.service.structured_output import with_schema_in_prompt
from foveal.service.trace import Trace
from foveal.service.workers import WorkerPool

if TYPE_CHECKING:
    from foveal.processors.processor import Processor

Result = TypeVar("Result")

_DOWNLOADS_AT_ONCE = 16  # of one request, so that it cannot take them all
_MAX_CONTEXTS_COUNTED = 4  # counting stops once the images or the text fill this many contexts
_WINDOW_CHARS = 32_768
_MAX_CHARS_PER_TOKEN = 8  # on average over a long text
_TOKENS_PER_CUT = 64  # the most that cutting a text in two could add to its count
_BYTES_PER_CHAR = 512  # that tokenising takes, in scripts with several tokens to a character


def load_processor(settings: Settings) -> "Processor":
    """Imports the model libraries, and downloads everything but the weights."""
    checkpoint = Checkpoint.of(settings)
    read_quantization(checkpoint, settings.quantization)

    from foveal.processors.processor import Processor
    from foveal.processors.registry import open_family

    family = open_family(checkpoint, settings.model_impl)
    longest = family.model_config.max_positions
    if (settings.max_model_len or 0) > longest:
        raise ConfigError(
            f"--max-model-len {settings.max_model_len} is longer than the model's context; "
            f"use --max-model-len {longest} or less."
        )
    processor = Processor(family, settings.chat_template, settings.reasoning_parser)
    processor.check_tool_call_parser(settings.tool_call_parser)
    try:
        _check_image_limits(processor, checkpoint.image_limits, "--mm-processor-kwargs")
    except RequestError as error:
        raise ConfigError(str(error)) from None
    cap, least = settings.max_image_tokens, processor.vision.min_tokens if processor.vision else 0
    if cap and cap < least:
        raise ConfigError(
            f"--max-image-tokens {cap} is less than this model's smallest image; "
            f"use --max-image-tokens {least} or more."
        )
    return processor


def _check_image_limits(processor: "Processor", limits: Mapping[str, int], param: str) -> None:
    if limits and processor.vision:
        processor.vision.with_limits(limits, param)


@dataclass(frozen=True)
class RenderedPrompt:
    """A rendered chat and its image files, which is all that a queued request needs to keep."""

    text: str
    images: tuple[ImagePart, ...]  # with MediaFiles as their sources
    max_image_tokens: int | None
    image_limits: Mapping[str, int]
    cache_salt: str
    param: str
    wants_preview: bool


class InputProcessor:
    def __init__(self, settings: Settings, processor: "Processor") -> None:
        self.processor = processor
        self._settings = settings
        self._image_limits = settings.mm_processor_kwargs or {}
        self._sources = Sources(settings)
        self._workers = WorkerPool(settings.max_preprocess_bytes)
        self._images = processor.vision and ImageLoader(settings, processor.vision, self._workers)

    async def render(self, chat: Chat, charge: Charge, trace: Trace) -> RenderedPrompt:
        self._check_counts(chat.images, chat.param)
        _check_image_limits(self.processor, chat.image_limits, "mm_processor_kwargs")
        caps = [cap for cap in (chat.max_image_tokens, self._settings.max_image_tokens) if cap]
        sizes = min(caps, default=None), {**self._image_limits, **chat.image_limits}
        chat = await self._with_pages(chat, charge, trace)
        chat = await self._with_clips(chat, sizes, charge, trace)
        text, images = await asyncio.to_thread(self._apply_template, chat), chat.images

        async def fetch(image: ImagePart) -> ImagePart:
            return replace(image, source=await self._sources.load(image, charge))

        trace.num_images = len(images)
        if images:
            with trace.timing("fetch"):
                images = await _for_each(fetch, images, _DOWNLOADS_AT_ONCE)
        return RenderedPrompt(
            text, tuple(images), *sizes, chat.cache_salt, chat.param, chat.wants_preview
        )

    async def tokenize(self, rendered: RenderedPrompt, trace: Trace) -> Tokenized:
        tokenized, _ = await self._tokenize(rendered, 0, trace)
        if self._images and rendered.wants_preview and rendered.images:
            tokenized = replace(tokenized, preview=await self._images.preview(rendered.images[0]))
        text = self.processor.tokenizer.unescape(tokenized.text)
        mm_positions = self.processor.find_mm_positions(tokenized.token_ids)
        firsts = [0, *accumulate(tokenized.image_tokens)][:-1]
        return replace(
            tokenized, text=text, image_starts=mm_positions.take(firsts, mode="clip").tolist()
        )

    async def tokenize_raw(self, raw: RawPrompts) -> Tokenized:
        text, *others = raw.prompts
        if others or not isinstance(text, str):
            raise RequestError("must be one string.", param="prompt", code="invalid_value")
        self._check_text_length(len(text), "prompt")
        return Tokenized(text, await self._encode_raw(text, raw, 0), [])

    async def build(self, rendered: RenderedPrompt, max_model_len: int, trace: Trace) -> Prompt:
        await self._refuse_long_text(rendered.text, max_model_len, rendered.param)
        tokenized, images = await self._tokenize(rendered, max_model_len, trace)
        trace.prompt_tokens = len(tokenized.token_ids)
        trace.image_tokens = sum(tokenized.image_tokens)
        if max(trace.prompt_tokens, trace.image_tokens) >= max_model_len:
            raise _too_long(trace, max_model_len, rendered.param)
        place = partial(self._place, tokenized.token_ids, images)
        return await asyncio.to_thread(place, rendered.cache_salt, rendered.param)

    async def build_raw(self, raw: RawPrompts, max_model_len: int, trace: Trace) -> list[Prompt]:
        self._check_text_length(sum(map(len, raw.prompts)), "prompt")
        with trace.timing("preprocess"):
            prompts = [await self._build_one(one, raw, max_model_len) for one in raw.prompts]
        trace.prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        return prompts

    async def encode_prediction(self, text: str, max_model_len: int) -> tuple[int, ...]:
        """Keeps what an answer could hold. Special tokens stay so, as the model may write them."""
        self._check_text_length(len(text), "prediction")
        tokenizer, vocab_size = self.processor.tokenizer, self.processor.vocab_size
        text = tokenizer.verbatim(text[: _MAX_CHARS_PER_TOKEN * max_model_len])
        return tuple(i for i in await self._encode(tokenizer.encode, text) if i < vocab_size)

    async def encode_bad_words(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Returns each word's tokens, both at the start of a line and after a space."""
        tokenizer = self.processor.tokenizer

        def encode(_: str) -> tuple[tuple[int, ...], ...]:
            spellings = (space + word.lstrip() for word in words for space in ("", " "))
            return tuple(
                filter(None, (tuple(tokenizer.encode(tokenizer.verbatim(s))) for s in spellings))
            )

        return await self._encode(encode, "".join(words)) if words else ()

    async def aclose(self) -> None:
        await self._sources.aclose()
        self._workers.close()
        if self._images:
            self._images.close()

    async def _with_pages(self, chat: Chat, charge: Charge, trace: Trace) -> Chat:
        """Fetches each document, and returns the chat with an image for each of its pages."""
        loader, documents = self._images, [image for image in chat.images if image.is_document]
        if not (loader and documents):
            return chat

        async def open_one(document: ImagePart) -> tuple[MediaFile, int]:
            file = await self._sources.load(document, charge)
            return file, await loader.count_pages(file)

        with trace.timing("fetch"):
            opened = await _for_each(open_one, documents, _DOWNLOADS_AT_ONCE)
        num_pages = sum(count for _, count in opened)
        self._check_counts([i for i in chat.images if not i.is_document], chat.param, num_pages)

        def pages(image: ImagePart) -> list[ImagePart]:
            if not image.is_document:
                return [image]
            file, count = opened.pop(0)
            return [replace(image, source=file, page=page + 1) for page in range(count)]

        return chat.map_images(pages)

    async def _with_clips(
        self, chat: Chat, sizes: tuple[int | None, Mapping[str, int]], charge: Charge, trace: Trace
    ) -> Chat:
        """Fetches each video, and returns the chat with its texts and clips in its place."""
        loader, videos = self._images, [image for image in chat.images if image.is_video]
        if not (loader and videos):
            return chat
        options = chat.video_options or (self._settings.media_io_kwargs or {}).get("video", {})

        async def lay_out(video: ImagePart) -> list[Part]:
            video = replace(video, source=await self._sources.load(video, charge))
            return await loader.lay_out_video(video, options, *sizes)

        with trace.timing("fetch"):
            layouts = await _for_each(lay_out, videos, _DOWNLOADS_AT_ONCE)
        return chat.map_images(lambda image: layouts.pop(0) if image.is_video else [image])

    def _check_counts(self, images: Sequence[ImagePart], param: str, num_pages: int = 0) -> None:
        num_videos, settings = sum(image.is_video for image in images), self._settings
        if num_videos > (
            limit := settings.limit_videos_per_prompt * bool(settings.limit_mm_per_prompt)
        ):
            raise RequestError(
                f"there are {num_videos} videos; the limit is {limit} (--limit-mm-per-prompt). "
                "Send fewer.",
                param=param,
                code="too_many_images",
            )
        if (count := len(images) - num_videos + num_pages) > (
            limit := self._settings.limit_mm_per_prompt
        ):
            pages = f", {num_pages} of them pages" if num_pages else ""
            raise RequestError(
                f"there are {count} images{pages}; the limit is {limit} (--limit-mm-per-prompt). "
                "Send fewer.",
                param=param,
                code="too_many_images",
            )

    def _apply_template(self, chat: Chat) -> str:
        self._check_text_length(chat.count_characters(), chat.param)
        kwargs = {**(self._settings.default_chat_template_kwargs or {}), **chat.template_kwargs}
        if chat.reasoning_effort:
            kwargs["enable_thinking"] = chat.template_kwargs.get(
                "enable_thinking", chat.reasoning_effort != "none"
            )
        return self.processor.render(with_schema_in_prompt(replace(chat, template_kwargs=kwargs)))

    def _check_text_length(self, length: int, param: str) -> None:
        if length > (limit := self._settings.max_text_chars):
            raise RequestError(
                f"there are {length:,} characters of text, and this model's maximum context "
                f"length is limited to {limit:,} of them (--max-text-chars). Send less, and send "
                "images as image_url parts.",
                param=param,
                code="context_length_exceeded",
            )

    async def _encode_raw(self, text: str, raw: RawPrompts, limit: int) -> list[int]:
        text = self.processor.tokenizer.verbatim(text)
        await self._refuse_long_text(text, limit, "prompt")
        encode = partial(self.processor.encode, add_special_tokens=raw.add_special_tokens)
        return await self._encode(encode, text)

    async def _build_one(self, prompt: str | Sequence[int], raw: RawPrompts, limit: int) -> Prompt:
        ids = await self._encode_raw(prompt, raw, limit) if isinstance(prompt, str) else prompt
        if len(ids) >= limit:
            raise _too_long(Trace(prompt_tokens=len(ids)), limit, "prompt")
        return await asyncio.to_thread(self._place, list(ids), [], raw.cache_salt, "prompt")

    def _place(self, ids: list[int], images: list[PreparedImage], salt: str, param: str) -> Prompt:
        self.processor.check_token_ids(ids, param)  # a tokenizer may know more than its model
        if not self._settings.enable_prefix_caching:
            salt = uuid.uuid4().hex
        try:
            return self.processor.place(ids, images, salt)
        except RequestError as error:
            raise error.at(param) from None

    async def _tokenize(
        self, rendered: RenderedPrompt, keep_tokens: int, trace: Trace
    ) -> tuple[Tokenized, list[PreparedImage]]:
        """Preprocesses the images and tokenises. Past `keep_tokens`, images are only counted."""
        total, least = 0, self.processor.vision.min_tokens if self.processor.vision else 0
        context = keep_tokens or self.processor.family.model_config.max_positions
        clips = [part.clip for part in rendered.images if part.clip]
        if (count := sum(clip.num_tokens or least for clip in clips)) >= context:
            raise RequestError(
                f"the video's frames make at least {count:,} tokens; {_context(context)}. Lower "
                'num_frames or fps in media_io_kwargs, or set detail to "low".',
                param=rendered.param,
                code="context_length_exceeded",
            )

        async def prepare(part: ImagePart) -> tuple[PreparedImage, int]:
            nonlocal total
            assert self._images
            family = self.processor.vision
            assert family
            part = replace(part, detail=family.detail_among(part.detail, len(rendered.images)))
            image = await self._images.prepare(
                part, rendered.max_image_tokens, rendered.image_limits, rendered.cache_salt, trace
            )
            total += image.num_embeddings
            if 0 < _MAX_CONTEXTS_COUNTED * keep_tokens < total:
                raise RequestError(
                    f"the images up to this one make {total:,} tokens; {_context(keep_tokens)}. "
                    'Send fewer images, or set detail to "low".',
                    code="context_length_exceeded",
                )
            return image if total < keep_tokens else replace(image, tiles=()), image.num_embeddings

        prepared = await _for_each(prepare, rendered.images, self._workers.width)
        text = self.processor.expand(rendered.text, [image.text for image, _ in prepared])
        with trace.timing("preprocess"):
            token_ids = await self._encode(self.processor.encode_chat, text)
        return Tokenized(text, token_ids, [n for _, n in prepared]), [i for i, _ in prepared]

    async def _encode(self, encode: Callable[[str], Result], text: str) -> Result:
        if len(text) <= _WINDOW_CHARS:  # so that it never waits behind images
            return await asyncio.to_thread(encode, text)
        return await self._workers.run(partial(encode, text), _BYTES_PER_CHAR * len(text))

    async def _refuse_long_text(self, text: str, limit: int, param: str) -> None:
        """Raises if a text cannot fit, counting in windows. The whole could take a gigabyte."""
        if not limit or len(text) <= _WINDOW_CHARS:
            return
        count = 0
        for start in range(0, len(text), _WINDOW_CHARS):
            window = text[start : start + _WINDOW_CHARS]
            ids = await self._workers.run(partial(self.processor.encode, window, False))
            if (count := count + len(ids) - _TOKENS_PER_CUT) > _MAX_CONTEXTS_COUNTED * limit:
                break
        if count >= limit:
            raise RequestError(
                f"the prompt's text has at least {count:,} tokens; {_context(limit)}. Send less "
                "text.",
                param=param,
                code="context_length_exceeded",
            )


async def _for_each(
    work: Callable[[ImagePart], Awaitable[Result]], images: Sequence[ImagePart], at_once: int
) -> list[Result]:
    """Runs the work concurrently. The first failure cancels the rest, and names its image."""
    limit = asyncio.Semaphore(at_once)

    async def one(image: ImagePart) -> Result:
        try:
            async with limit:
                return await work(image)
        except RequestError as error:
            raise error.at(image.param) from None

    tasks = [asyncio.ensure_future(one(image)) for image in images]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _context(limit: int) -> str:
    """Agent frameworks look for these words, and some for the plain number, to shorten a chat."""
    return f"this model's maximum context length is {limit} tokens, including the answer"


def _too_long(trace: Trace, limit: int, param: str) -> RequestError:
    from_images, remedy = "", "Send less text"
    if count := trace.num_images:
        from_images = f" ({trace.image_tokens:,} from {count} image{'s' * (count > 1)})"
    if 2 * trace.image_tokens > trace.prompt_tokens:
        remedy = 'Send fewer images, or set detail to "low"'
    return RequestError(
        f"the prompt has {trace.prompt_tokens:,} tokens{from_images}; {_context(limit)}. {remedy}.",
        param=param,
        code="context_length_exceeded",
    )
