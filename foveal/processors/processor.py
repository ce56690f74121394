"""Renders and tokenises a chat, and places its images. None of this needs weights."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

import numpy as np

from foveal.chat_templates.probe import Abilities, probe, probe_pair
from foveal.chat_templates.renderer import Renderer
from foveal.chat_templates.template import Template, find_source, read_bundled
from foveal.config.settings import REASONING_PARSERS, TOOL_CALL_PARSERS
from foveal.errors import ConfigError, RequestError
from foveal.processors.base import Family, VisionFamily
from foveal.processors.tokenizer import Tokenizer
from foveal.protocol.chat import Chat
from foveal.protocol.prompt import Indices, PreparedImage, Prompt
from foveal.protocol.reasoning import REASONING_FORMATS, ReasoningFormat, find_reasoning_format
from foveal.tool_formats.base import ToolFormat
from foveal.tool_formats.parsing.template import ResponseTemplate, find_response_template
from foveal.tool_formats.registry import DEFAULT_FORMAT

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Some of Gemma's checkpoints list these in their generation config alone.
_GEMMA_TURN_ENDS = ("<end_of_turn>", "<turn|>", "<|tool_response>")
_NO_PAIRS = (
    "A reranker needs a chat template that is made for messages of the roles query and document; "
    "give one with --chat-template."
)


def _ids(value: object) -> set[int]:
    """Returns the token ids in a config's field, which holds one, a list or None."""
    values = value if isinstance(value, list) else [value]
    return {token_id for token_id in values if isinstance(token_id, int)}


def _choose_reasoning_format(
    detected: ReasoningFormat | None, parser_name: str | None
) -> ReasoningFormat | None:
    """Returns the format that `--reasoning-parser` names, or the model's own variant of it."""
    if not parser_name:
        return detected
    named = REASONING_FORMATS[REASONING_PARSERS[parser_name]]
    return detected if detected and detected.end == named.end else named


class Processor:
    """A model's chat template, tokenizer and markers, which turn a chat into a Prompt."""

    def __init__(
        self, family: Family, chat_template: str | None = None, reasoning_parser: str | None = None
    ) -> None:
        self.family = family
        self.vision = family if isinstance(family, VisionFamily) else None
        self.pooling = family.checkpoint.pooling
        self.vocab_size = family.model_config.vocab_size
        self.generation_config = family.checkpoint.read_json("generation_config.json") or None

        tokenizer = family.tokenizer
        # The tokenizer's EOS is added because it ends a turn, and fine-tunes often omit it.
        turn_ends = _ids(
            [tokenizer.eos_token_id, tokenizer.get_added_vocab().get(family.spec.turn_end)]
        )
        self.eos_token_ids = frozenset(self._configured_eos_ids() | turn_ends)
        self._bos: str | None = tokenizer.bos_token
        shipped = family.chat_template
        source = self._choose_source(chat_template)
        # As in transformers: a processor supplies the BOS that LLaVA's template leaves out, and a
        # tokenizer on its own leaves that to the template, if there is one.
        pooling = self.pooling
        embeds_plain_text = pooling and not (pooling.uses_template or pooling.is_reranker)
        self._adds_special_tokens = bool(self.vision or embeds_plain_text)
        self.has_template = not embeds_plain_text or chat_template is not None
        # The checkpoint's own delimiters stay structural under another template.
        structural_ids = self._structural_ids(tokenizer, f"{source} {shipped}")
        placeholder = self.vision.placeholder if self.vision else None
        self.tokenizer = Tokenizer(tokenizer.backend_tokenizer, structural_ids, placeholder)

        response_template = self._find_response_template(source)
        self._renderer = Renderer(self._probe(source, response_template))
        self.call_rules = self._renderer.call_rules
        self._template_format = self.call_rules.tool_format if self.call_rules else DEFAULT_FORMAT

        added: dict[str, int] = tokenizer.get_added_vocab()
        detected = find_reasoning_format(response_template, source, added)
        self.reasoning_format = _choose_reasoning_format(detected, reasoning_parser)
        self.marker_ids = self._marker_ids(added)

    def check_tool_call_parser(self, name: str | None) -> None:
        """Refuses another format than the one that the prompt will ask the model for."""
        if name and TOOL_CALL_PARSERS[name] != self._template_format.parser_name:
            raise ConfigError(
                f"--tool-call-parser {name} does not fit the calls that this model's chat template "
                "asks for; leave it out, as the format is found from the template."
            )

    def tool_format(self, chat: Chat) -> ToolFormat:
        """Returns the format in which the prompt asks for calls."""
        return self._renderer.tool_format(chat)

    def render(self, chat: Chat) -> str:
        """Returns the prompt's escaped text, with one placeholder for each image."""
        return self._renderer.render(chat.map_text(self.tokenizer.escape))

    def expand(self, text: str, expansions: Sequence[str]) -> str:
        """Replaces each image's placeholder with the text that the image expands to."""
        first, *rest = text.split(self.vision.placeholder) if self.vision else [text]
        if self.vision:
            expansions = [self.vision.numbered(image, i) for i, image in enumerate(expansions)]
        return first + "".join(image + after for image, after in zip(expansions, rest, strict=True))

    def encode_chat(self, text: str) -> list[int]:
        return self.encode(text, self._adds_special_tokens)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        has_bos = bool(self._bos and text.startswith(self._bos))
        return self.tokenizer.encode(text, add_special_tokens and not has_bos)

    def check_token_ids(self, token_ids: Iterable[int], param: str) -> None:
        if max(token_ids, default=0) >= self.vocab_size:
            raise RequestError(
                f"has an unknown id; this model's token ids end at {self.vocab_size - 1}.",
                param=param,
                code="invalid_value",
            )

    def find_mm_positions(self, token_ids: list[int]) -> Indices:
        """Returns the positions of the tokens that an image's embeddings replace."""
        image_token_ids = self.vision.image_token_ids if self.vision else []
        return np.flatnonzero(np.isin(token_ids, image_token_ids))

    def place(
        self, token_ids: list[int], images: Sequence[PreparedImage], salt: str = ""
    ) -> Prompt:
        """Finds each image's placeholders among the tokens, and returns the checked Prompt."""
        if not token_ids:
            raise RequestError("the prompt has no tokens. Send some text.")
        mm_positions = self.find_mm_positions(token_ids)
        counts = [
            len(self.find_mm_positions(self.tokenizer.encode(image.text))) for image in images
        ]
        if len(mm_positions) != sum(counts):
            raise RequestError(
                f"the prompt has {len(mm_positions):,} image placeholders, but its images expand "
                f"to {sum(counts):,}. Send images as image_url parts, and check the chat template.",
                code="image_placeholder_mismatch",
            )
        by_image = np.split(mm_positions, np.cumsum(counts))[:-1] if images else []
        digest = hashlib.sha256(ascii(salt).encode()).digest() if salt else b""
        positions = self.vision.find_positions(token_ids, images) if self.vision else None
        return Prompt(tuple(token_ids), tuple(images), tuple(by_image), digest, positions)

    def _choose_source(self, override: str | None) -> str:
        """Returns the template's source. The user's comes first, and a bundled one last."""
        spec = self.family.spec
        pooling = self.pooling
        if not pooling or override is not None:
            return find_source(override, self.family.chat_template, spec.template)
        source = pooling.template or find_source(None, self.family.chat_template, spec.template)
        if not pooling.is_reranker:
            return source if pooling.uses_template else read_bundled("plain")
        if pooling.uses_template and probe_pair(self._make_template(source)):
            return source
        if not spec.reranker_template:
            raise ConfigError(_NO_PAIRS)
        return read_bundled(spec.reranker_template)

    def _probe(self, source: str, response_template: ResponseTemplate | None) -> Abilities:
        template = self._make_template(source)
        if not (self.pooling and self.pooling.is_reranker):
            return probe(template, response_template)
        abilities = probe_pair(template)
        if not abilities:
            raise ConfigError(_NO_PAIRS)
        return abilities

    def _make_template(self, source: str) -> Template:
        variables = self.family.tokenizer.special_tokens_map
        if self.vision:
            return Template(source, variables, self.vision.placeholder, self.vision.image_text)
        return Template(source, variables, placeholder=None)

    def _find_response_template(self, source: str) -> ResponseTemplate | None:
        """Returns the checkpoint's response template, or else transformers' for its type."""
        template: ResponseTemplate | None
        template = getattr(self.family.tokenizer, "response_template", None)
        if template or "tools" not in source:  # the search takes a second to import
            return template
        return find_response_template(self.family.hf_config.model_type)

    def _generation_ids(self, name: str) -> set[int]:
        return _ids((self.generation_config or {}).get(name))

    def _configured_eos_ids(self) -> set[int]:
        """Returns the generation config's EOS tokens, or else all the others that are known."""
        ids = self._generation_ids("eos_token_id")
        if ids:
            return ids
        config = self.family.hf_config
        for level in (config, config.get_text_config()):
            ids |= _ids(getattr(level, "eos_token_id", None))
        added = self.family.tokenizer.get_added_vocab()
        return ids | {added[token] for token in _GEMMA_TURN_ENDS if token in added}

    def _marker_ids(self, added: Mapping[str, int]) -> frozenset[int]:
        """Returns the tokens that mark reasoning and calls.

        Parsers and grammars take them for text, even where they are special tokens.
        """
        markers = DEFAULT_FORMAT.markers() + self._template_format.markers()
        if self.reasoning_format:
            markers += astuple(self.reasoning_format)
        spelled = "\0".join(markers)
        return frozenset(i for token, i in added.items() if token in spelled) - self.eos_token_ids

    def _structural_ids(self, tokenizer: "PreTrainedTokenizerFast", templates: str) -> set[int]:
        """Returns the tokens that a user may not type: delimiters, image markers, BOS and EOS.

        The other special tokens name the model's tasks, such as `<bbox>`, and may be typed.
        """
        ids = set(self.eos_token_ids)
        for name in ("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id"):
            ids |= _ids(getattr(tokenizer, name)) | self._generation_ids(name)
        for token_id, token in tokenizer.added_tokens_decoder.items():
            is_delimiter = token.special and token.content in templates
            is_marker = self.vision and re.fullmatch(self.vision.image_markers, token.content)
            if is_delimiter or is_marker or token_id >= self.vocab_size:  # it has no embedding
                ids.add(token_id)
        return ids
