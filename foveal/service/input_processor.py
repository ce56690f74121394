"""Turns a chat into a checked Prompt. A caller's mistakes in text or media are found here."""

import asyncio
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING

from foveal.config.checkpoint import Checkpoint
from foveal.config.model import UnsupportedError
from foveal.config.processor_kwargs import read_processor_kwargs
from foveal.config.quantization import read_quantization
from foveal.config.settings import Settings
from foveal.config.video_options import merge_sampling
from foveal.errors import ConfigError, RequestError
from foveal.mm.fetch import Charge
from foveal.protocol.chat import Chat, VideoPart
from foveal.protocol.completion import RawPrompts
from foveal.protocol.outputs import Tokenized
from foveal.protocol.prompt import PreparedImage, Prompt
from foveal.service.backend import Source
from foveal.service.context_length import prompt_too_long
from foveal.service.media import limits
from foveal.service.media.loader import CountedImage, Item, MediaOptions
from foveal.service.media.pipeline import MediaPipeline
from foveal.service.resources import Resources
from foveal.service.structured_output import with_schema_in_prompt
from foveal.service.text_encoder import TextEncoder
from foveal.service.trace import Trace

if TYPE_CHECKING:
    from foveal.processors.base import Family
    from foveal.processors.processor import Processor


def open_checked_family(settings: Settings, checkpoint: Checkpoint) -> "Family":
    """Returns the model's family. It refuses whatever it can before the weights are downloaded."""
    read_quantization(checkpoint, settings.quantization)

    from foveal.processors.registry import open_family, unsupported

    family = open_family(checkpoint, settings.model_impl)
    if checkpoint.assistant:
        from foveal.config.assistant import read_assistant_config

        read_assistant_config(checkpoint)
    if family.model_impl == "transformers" and not checkpoint.has_weights():
        from foveal.models.generic.support import trace_checkpoint

        try:
            trace_checkpoint(checkpoint)
        except UnsupportedError as reason:
            raise unsupported(checkpoint, reason) from reason
    return family


def load_processor(settings: Settings, checkpoint: Checkpoint | None = None) -> "Processor":
    """Imports the model libraries, and downloads everything but the weights."""
    checkpoint = checkpoint or Checkpoint.of(settings)
    family = open_checked_family(settings, checkpoint)

    from foveal.processors.processor import Processor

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
    max_tokens = settings.max_image_tokens
    if processor.vision and max_tokens and max_tokens < processor.vision.min_tokens:
        raise ConfigError(
            f"--max-image-tokens {max_tokens} is less than this model's smallest image; "
            f"use --max-image-tokens {processor.vision.min_tokens} or more."
        )
    return processor


def _check_image_limits(
    processor: "Processor", image_limits: Mapping[str, int], param: str
) -> None:
    if image_limits and processor.vision:
        processor.vision.with_limits(image_limits, param)


@dataclass(frozen=True)
class PreparedRequest:
    """A request whose files are fetched and whose chat is rendered. Any task can start from it.

    It has no tiles yet, since they are many times their files' size and it may have to wait.
    """

    source: Source
    text: str = ""  # a chat's, with one placeholder for each item
    items: tuple[Item, ...] = ()
    options: MediaOptions = field(default_factory=MediaOptions)


class InputProcessor:
    """Prepares requests, and makes their tokens and tiles. It needs no weights and no engine."""

    def __init__(
        self,
        settings: Settings,
        processor: "Processor",
        served_context: int | None = None,
        resources: Resources | None = None,
    ) -> None:
        """`served_context` is the engine's, which memory may have made shorter than the model's.

        Without a server's `resources` it makes its own, which `aclose` ends.
        """
        self.processor = processor
        self._settings = settings
        self._room_for_answer = 0 if processor.pooling else 1
        self._max_positions = processor.family.model_config.max_positions
        self._context = served_context or settings.max_model_len or self._max_positions
        processor_kwargs = read_processor_kwargs(settings.mm_processor_kwargs or {}, "")
        media_io_kwargs = settings.media_io_kwargs or {}
        self._image_limits = processor_kwargs.image_limits
        self._video_sampling = merge_sampling(
            media_io_kwargs.get("video", {}), processor_kwargs.video_options
        )
        self._resources = resources or Resources(settings)
        self.text_encoder = TextEncoder(processor, self._resources.workers, settings.max_text_chars)
        self._max_image_tokens = settings.max_image_tokens
        self._media: MediaPipeline | None = None
        if processor.vision:
            fitting = settings.limit_images_to_fit(self._context, self._max_positions)
            if fitting:
                self._max_image_tokens = max(fitting, processor.vision.min_tokens)
            self._media = MediaPipeline(settings, processor.vision, self._resources)

    async def fetch(self, chat: Chat, charge: Charge, trace: Trace) -> Chat:
        """Returns a chat that holds its files, so that it can be prepared often at no more cost."""
        limits.check_parts(chat.images, self._settings, chat.param)
        if not (self._media and chat.images):
            return chat
        with trace.timing("fetch"):
            return await self._media.fetch(chat, charge)

    async def prepare(self, source: Source, charge: Charge, trace: Trace) -> PreparedRequest:
        """Fetches a chat's files, expands them into items, and renders the chat."""
        if isinstance(source, RawPrompts):
            return PreparedRequest(source)
        expanded = await self.expand(source, charge, trace)
        assert isinstance(expanded.source, Chat)
        return replace(expanded, source=source, text=await self.render(expanded.source))

    async def expand(self, chat: Chat, charge: Charge, trace: Trace) -> PreparedRequest:
        """Does the first half of `prepare`. The result's chat has one part for each item."""
        limits.check_parts(chat.images, self._settings, chat.param)
        _check_image_limits(self.processor, chat.image_limits, "mm_processor_kwargs")
        options = self._find_media_options(chat)
        items: list[Item] = []
        if self._media and chat.images:
            # Too much text is refused before anything is fetched.
            num_chars = await asyncio.to_thread(chat.count_characters)
            self.text_encoder.check_length(num_chars, chat.param)
            with trace.timing("fetch"):
                chat, items = await self._media.expand(chat, options, charge)
        trace.num_images += len(items)
        return PreparedRequest(chat, items=tuple(items), options=options)

    async def render(self, chat: Chat) -> str:
        return await asyncio.to_thread(self._render, chat)

    def check_totals(self, chats: Sequence[Chat], param: str) -> None:
        """Holds several chats together to the limits on one request's files and text."""
        limits.check_parts([part for chat in chats for part in chat.images], self._settings, param)
        self.text_encoder.check_length(sum(chat.count_characters() for chat in chats), param)

    async def build_prompts(
        self, prepared: PreparedRequest, max_model_len: int, trace: Trace
    ) -> list[Prompt]:
        """Returns the engine's input: a chat's one prompt, or each of the raw ones."""
        source = prepared.source
        if isinstance(source, RawPrompts):
            return await self._build_raw_prompts(source, max_model_len, trace)
        await self.text_encoder.check_fits(prepared.text, max_model_len, source.param)
        images = await self.preprocess(prepared, max_model_len, trace)
        salt = self.choose_salt(source)
        return [
            await self.assemble(prepared.text, images, salt, source.param, max_model_len, trace)
        ]

    async def preprocess(
        self, prepared: PreparedRequest, max_model_len: int | None, trace: Trace
    ) -> list[CountedImage]:
        """Makes the items' tiles. Without `max_model_len`, their tokens are only counted."""
        family = self.processor.vision
        if not (family and self._media):
            return []
        context = max_model_len or self._max_positions
        limits.check_clips(prepared.items, family.min_tokens, context, prepared.source.param)
        return await self._media.preprocess(prepared.items, prepared.options, max_model_len, trace)

    async def assemble(
        self,
        text: str,
        images: list[CountedImage],
        salt: str,
        param: str,
        max_model_len: int,
        trace: Trace,
    ) -> Prompt:
        """Returns the prompt of a rendered chat and its images, if that fits the context."""
        tokenized = await self._encode(text, images, trace)
        num_tokens = len(tokenized.token_ids)
        num_image_tokens = sum(tokenized.image_tokens)
        trace.prompt_tokens += num_tokens
        trace.image_tokens += num_image_tokens
        if num_tokens + self._room_for_answer > max_model_len or num_image_tokens >= max_model_len:
            raise prompt_too_long(
                num_tokens, tokenized.image_tokens, max_model_len, param, self.text_encoder.remedy
            )
        prepared_images = [counted.image for counted in images]
        return await asyncio.to_thread(
            self._place, tokenized.token_ids, prepared_images, salt, param
        )

    def choose_salt(self, source: Source) -> str:
        return source.cache_salt if self._settings.enable_prefix_caching else uuid.uuid4().hex

    async def tokenize(self, prepared: PreparedRequest, trace: Trace) -> Tokenized:
        """Returns the prompt as the model would get it, even if it does not fit the context."""
        source = prepared.source
        if isinstance(source, RawPrompts):
            return await self._tokenize_raw(source)
        counted_images = await self.preprocess(prepared, None, trace)
        tokenized = await self._encode(prepared.text, counted_images, trace)
        preview = None
        if self._media and prepared.items and source.wants_preview:
            preview = await self._media.preview(prepared.items[0])
        mm_positions = self.processor.find_mm_positions(tokenized.token_ids)
        offsets = [0, *accumulate(tokenized.image_tokens)][:-1]
        return replace(
            tokenized,
            text=self.processor.tokenizer.unescape(tokenized.text),
            image_starts=mm_positions.take(offsets, mode="clip").tolist(),
            image_sizes=[counted.image.size for counted in counted_images],
            preview=preview,
        )

    async def aclose(self) -> None:
        await self._resources.aclose()

    def _find_media_options(self, chat: Chat) -> MediaOptions:
        caps = [cap for cap in (chat.max_image_tokens, self._max_image_tokens) if cap]
        num_videos = sum(isinstance(part, VideoPart) for part in chat.images)
        return MediaOptions(
            max_image_tokens=min(caps, default=None),
            image_limits={**self._image_limits, **chat.image_limits},
            video_sampling=chat.video_options or self._video_sampling,
            max_video_tokens=self._context // max(1, num_videos),
            cache_salt=chat.cache_salt,
        )

    def _render(self, chat: Chat) -> str:
        self.text_encoder.check_length(chat.count_characters(), chat.param)
        defaults = dict(self._settings.default_chat_template_kwargs or {})
        if chat.reasoning_effort:  # the request's field wins over the server's variables
            defaults.pop("reasoning_effort", None)
            defaults["enable_thinking"] = chat.reasoning_effort != "none"
        kwargs = {**defaults, **chat.template_kwargs}
        return self.processor.render(with_schema_in_prompt(replace(chat, template_kwargs=kwargs)))

    async def _encode(self, text: str, images: list[CountedImage], trace: Trace) -> Tokenized:
        """Expands each placeholder to its image's text, and tokenises the whole."""
        text = self.processor.expand(text, [counted.image.text for counted in images])
        with trace.timing("preprocess"):
            token_ids = await self.text_encoder.encode_chat(text)
        return Tokenized(text, token_ids, [counted.num_tokens for counted in images])

    async def _tokenize_raw(self, raw: RawPrompts) -> Tokenized:
        text = raw.prompts[0]
        if len(raw.prompts) > 1 or not isinstance(text, str):
            raise RequestError("must be one string.", param="prompt", code="invalid_value")
        self.text_encoder.check_length(len(text), "prompt")
        token_ids = await self.text_encoder.encode_raw(text, raw.add_special_tokens, None)
        return Tokenized(text, token_ids, [])

    async def _build_raw_prompts(
        self, raw: RawPrompts, max_model_len: int, trace: Trace
    ) -> list[Prompt]:
        async def build(prompt: str | Sequence[int]) -> Prompt:
            if isinstance(prompt, str):
                prompt = await self.text_encoder.encode_raw(
                    prompt, raw.add_special_tokens, max_model_len
                )
            if len(prompt) + self._room_for_answer > max_model_len:
                raise prompt_too_long(
                    len(prompt), [], max_model_len, raw.param, self.text_encoder.remedy
                )
            salt = self.choose_salt(raw)
            return await asyncio.to_thread(self._place, list(prompt), [], salt, raw.param)

        self.text_encoder.check_length(sum(map(len, raw.prompts)), raw.param)
        with trace.timing("preprocess"):
            prompts = [await build(prompt) for prompt in raw.prompts]
        trace.prompt_tokens += sum(len(prompt.token_ids) for prompt in prompts)
        return prompts

    def _place(
        self, token_ids: list[int], images: list[PreparedImage], salt: str, param: str
    ) -> Prompt:
        self.processor.check_token_ids(token_ids, param)  # a tokenizer may know more than its model
        try:
            return self.processor.place(token_ids, images, salt)
        except RequestError as error:
            raise error.at(param) from None
