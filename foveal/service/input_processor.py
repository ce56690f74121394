"""Turns a chat into a checked Prompt. A caller's mistakes in text or images are found here."""

import asyncio
import math
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, TypeVar

from foveal.config.checkpoint import Checkpoint
from foveal.config.processor_kwargs import read_processor_kwargs
from foveal.config.quantization import read_quantization
from foveal.config.settings import Settings
from foveal.config.video_options import merge_sampling
from foveal.errors import ConfigError, RequestError
from foveal.mm.fetch import Charge
from foveal.mm.sources import Sources
from foveal.protocol.chat import Chat, ImagePart, Part
from foveal.protocol.completion import RawPrompts
from foveal.protocol.outputs import Tokenized
from foveal.protocol.prompt import PreparedImage, Prompt
from foveal.service.image_loader import ImageLoader, ImageOptions
from foveal.service.structured_output import with_schema_in_prompt
from foveal.service.trace import Trace
from foveal.service.workers import WorkerPool

if TYPE_CHECKING:
    from foveal.processors.processor import Processor

Item = TypeVar("Item")
Result = TypeVar("Result")

_DOWNLOADS_AT_ONCE = 16  # of one request, so that it cannot take them all
_MAX_CONTEXTS_COUNTED = 4  # counting stops once the images or the text fill this many contexts
_MIN_CLIPS_IN_A_JOB = 8  # since each job opens the video again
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
    options: ImageOptions
    param: str
    wants_preview: bool


@dataclass(frozen=True)
class _CountedImage:
    image: PreparedImage
    num_tokens: int


class _ImageTally:
    """Counts the tokens of a request's images as they are made, in any thread.

    Once they fill the context, tiles are dropped: only their count is needed, for the error.
    """

    def __init__(self, keep_tokens: int) -> None:
        self._keep_tokens = keep_tokens
        self._total = 0
        self._lock = threading.Lock()

    def add(self, image: PreparedImage) -> _CountedImage:
        with self._lock:
            self._total += image.num_embeddings
            total = self._total
        if 0 < _MAX_CONTEXTS_COUNTED * self._keep_tokens < total:
            raise RequestError(
                f"the images up to this one make {total:,} tokens; {_context(self._keep_tokens)}. "
                'Send fewer images, or set detail to "low".',
                code="context_length_exceeded",
            )
        kept = image if total < self._keep_tokens else replace(image, tiles=())
        return _CountedImage(kept, image.num_embeddings)


class InputProcessor:
    def __init__(
        self, settings: Settings, processor: "Processor", served_context: int | None = None
    ) -> None:
        """`served_context` is the engine's, which memory may have made shorter than the model's."""
        self.processor = processor
        longest = processor.family.model_config.max_positions
        self._context = served_context or settings.max_model_len or longest
        self._settings = settings
        processor_kwargs = read_processor_kwargs(settings.mm_processor_kwargs or {}, "")
        media_io_kwargs = settings.media_io_kwargs or {}
        self._image_limits = processor_kwargs.image_limits
        self._video_options = merge_sampling(
            media_io_kwargs.get("video", {}), processor_kwargs.video_options
        )
        self._sources = Sources(settings)
        self._workers = WorkerPool(settings.max_preprocess_bytes)
        self._images = processor.vision and ImageLoader(settings, processor.vision, self._workers)

    async def render(self, chat: Chat, charge: Charge, trace: Trace) -> RenderedPrompt:
        self._check_counts(chat.images, chat.param)
        _check_image_limits(self.processor, chat.image_limits, "mm_processor_kwargs")
        caps = [cap for cap in (chat.max_image_tokens, self._settings.max_image_tokens) if cap]
        options = ImageOptions(
            max_tokens=min(caps, default=None),
            limits={**self._image_limits, **chat.image_limits},
            cache_salt=chat.cache_salt,
        )
        if self._images and chat.images:
            # Too much text is refused before anything is fetched.
            self._check_text_length(await asyncio.to_thread(chat.count_characters), chat.param)
            with trace.timing("fetch"):
                chat = await self._with_files(chat, self._images, charge)
                chat = await self._with_clips(chat, self._images, options)
        text = await asyncio.to_thread(self._apply_template, chat)
        trace.num_images = len(chat.images)
        return RenderedPrompt(
            text=text,
            images=tuple(chat.images),
            options=options,
            param=chat.param,
            wants_preview=chat.wants_preview,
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
        return await asyncio.to_thread(place, rendered.options.cache_salt, rendered.param)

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

    async def _with_files(self, chat: Chat, loader: ImageLoader, charge: Charge) -> Chat:
        """Fetches every file, and returns the chat with an image for each page of a document."""

        async def fetch(part: ImagePart) -> list[ImagePart]:
            part = replace(part, source=await self._sources.load(part, charge))
            return [part] if part.is_video else await loader.split_pages(part)

        fetched = iter(await _for_each(fetch, chat.images, _DOWNLOADS_AT_ONCE))
        chat = chat.map_images(lambda _: next(fetched))
        self._check_counts(chat.images, chat.param)
        return chat

    async def _with_clips(self, chat: Chat, loader: ImageLoader, options: ImageOptions) -> Chat:
        """Returns the chat with each video's texts and clips in its place."""
        videos = [part for part in chat.images if part.is_video]
        sampling = chat.video_options or self._video_options

        async def lay_out(video: ImagePart) -> list[Part]:
            return await loader.lay_out_video(
                video, sampling, options, self._context // len(videos)
            )

        layouts = iter(await _for_each(lay_out, videos, self._workers.width))
        return chat.map_images(lambda part: next(layouts) if part.is_video else [part])

    def _check_counts(self, parts: Sequence[ImagePart], param: str) -> None:
        num_videos = sum(part.is_video for part in parts)
        max_videos = self._settings.limit_videos_per_prompt
        if num_videos > max_videos:
            raise _too_many(f"{num_videos} videos", max_videos, param)
        num_images = len(parts) - num_videos
        max_images = self._settings.limit_mm_per_prompt
        if num_images > max_images:
            num_pages = sum(part.page is not None for part in parts)
            pages = f", {num_pages} of them pages" if num_pages else ""
            raise _too_many(f"{num_images} images{pages}", max_images, param)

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
        prepared = await self._prepare_images(rendered, keep_tokens, trace)
        images = [counted.image for counted in prepared]
        text = self.processor.expand(rendered.text, [image.text for image in images])
        with trace.timing("preprocess"):
            token_ids = await self._encode(self.processor.encode_chat, text)
        return Tokenized(text, token_ids, [counted.num_tokens for counted in prepared]), images

    async def _prepare_images(
        self, rendered: RenderedPrompt, keep_tokens: int, trace: Trace
    ) -> list[_CountedImage]:
        loader = self._images
        family = self.processor.vision
        if not (loader and family):
            return []
        context = keep_tokens or family.model_config.max_positions
        clips = [part.clip for part in rendered.images if part.clip]
        num_clip_tokens = sum(clip.num_tokens or family.min_tokens for clip in clips)
        if num_clip_tokens >= context:
            raise RequestError(
                f"the video's frames make at least {num_clip_tokens:,} tokens; "
                f"{_context(context)}. Lower num_frames or fps in media_io_kwargs, or set detail "
                'to "low".',
                param=rendered.param,
                code="context_length_exceeded",
            )
        tally = _ImageTally(keep_tokens)

        async def prepare(job: list[ImagePart]) -> list[_CountedImage]:
            with _naming(job[0]):
                if job[0].clip:
                    return await loader.prepare_clips(job, rendered.options, trace, tally.add)
                return [tally.add(await loader.prepare(job[0], rendered.options, trace))]

        parts = [
            replace(part, detail=family.detail_among(part.detail, len(rendered.images)))
            for part in rendered.images
        ]
        # A video's jobs are long, so they leave half of the workers to other requests.
        jobs = _split_into_jobs(parts, max_jobs_per_video=max(1, self._workers.width // 2))
        results = await _gather(prepare, jobs, self._workers.width)
        return [counted for result in results for counted in result]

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


def _split_into_jobs(parts: list[ImagePart], max_jobs_per_video: int) -> list[list[ImagePart]]:
    """Returns the parts in order: each image alone, and a video's clips in a few long runs."""
    jobs: list[list[ImagePart]] = []
    for video, group in groupby(parts, lambda part: part.clip and (part.source, part.param)):
        members = list(group)
        length = 1
        if video:
            length = max(_MIN_CLIPS_IN_A_JOB, math.ceil(len(members) / max_jobs_per_video))
        jobs += [members[start : start + length] for start in range(0, len(members), length)]
    return jobs


async def _for_each(
    work: Callable[[ImagePart], Awaitable[Result]], images: Sequence[ImagePart], at_once: int
) -> list[Result]:
    """Runs the work concurrently. The first failure cancels the rest, and names its image."""

    async def named(image: ImagePart) -> Result:
        with _naming(image):
            return await work(image)

    return await _gather(named, images, at_once)


async def _gather(
    work: Callable[[Item], Awaitable[Result]], items: Sequence[Item], at_once: int
) -> list[Result]:
    """Runs the work concurrently. The first failure cancels the rest."""
    limit = asyncio.Semaphore(at_once)

    async def one(item: Item) -> Result:
        async with limit:
            return await work(item)

    tasks = [asyncio.ensure_future(one(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@contextmanager
def _naming(image: ImagePart) -> Iterator[None]:
    """Makes an error name the part of the request that has this image."""
    try:
        yield
    except RequestError as error:
        raise error.at(image.param) from None


def _too_many(found: str, limit: int, param: str) -> RequestError:
    return RequestError(
        f"there are {found}; the limit is {limit} (--limit-mm-per-prompt). Send fewer.",
        param=param,
        code="too_many_images",
    )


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
