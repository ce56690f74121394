"""Everything between a chat and a Prompt that needs no weights."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from foveal.chat import Chat
from foveal.chat_templates.renderer import Renderer
from foveal.chat_templates.template import Template, find_source
from foveal.errors import RequestError
from foveal.processors.family import Family
from foveal.processors.tokenizer import Tokenizer
from foveal.prompt import PreparedImage, Prompt


def _ids(value: Any) -> set[int]:
    return {i for i in (value if isinstance(value, list) else [value]) if isinstance(i, int)}


class Processor:
    def __init__(self, family: Family, chat_template: str | None = None) -> None:
        self.family = family
        text_config, tokenizer = family.config.get_text_config(), family.processor.tokenizer
        self.vocab_size: int = text_config.vocab_size
        self.generation_config = family.checkpoint.read_json("generation_config.json")
        self.eos_token_ids = frozenset(
            _ids(self.generation_config.get("eos_token_id"))
            or _ids(text_config.eos_token_id) | _ids(tokenizer.eos_token_id)
        )
        shipped = family.processor.chat_template or tokenizer.chat_template
        source = find_source(chat_template, shipped, family.template)
        # The checkpoint's own delimiters stay structural under another template.
        self.tokenizer = Tokenizer(
            tokenizer.backend_tokenizer, self._structural_ids(tokenizer, f"{source} {shipped}")
        )
        self._renderer = Renderer(
            Template(source, tokenizer.special_tokens_map, family.placeholder)
        )

    def render(self, chat: Chat) -> str:
        """The prompt's text, escaped for `self.tokenizer`, with a placeholder for each image."""
        return self._renderer.render(chat.map_text(self.tokenizer.escape))

    def expand(self, text: str, expansions: Sequence[str]) -> str:
        first, *rest = text.split(self.family.placeholder)
        return first + "".join(image + after for image, after in zip(expansions, rest, strict=True))

    def place(
        self, token_ids: list[int], images: Sequence[PreparedImage], salt: str = ""
    ) -> Prompt:
        """Find each image's slots among the tokens of the expanded text."""
        if not token_ids:
            raise RequestError("they make an empty prompt. Send some text.", param="messages")
        image_token = self.family.config.image_token_id
        slots = np.flatnonzero(np.array(token_ids) == image_token)
        counts = [self.tokenizer.encode(image.text).count(image_token) for image in images]
        if len(slots) != sum(counts):
            raise RequestError(
                f"The prompt has {len(slots):,} image slots, but its images expand to "
                f"{sum(counts):,}. Check the chat template.",
                code="image_placeholder_mismatch",
            )
        shares = np.split(slots, np.cumsum(counts))[:-1] if images else []
        digest = hashlib.sha256(ascii(salt).encode()).digest() if salt else b""
        return Prompt(tuple(token_ids), tuple(images), tuple(shares), digest)

    def _structural_ids(self, tokenizer: Any, templates: str) -> set[int]:
        """The tokens that give a prompt its shape. Other special tokens are the model's tasks."""
        ids = set(self.eos_token_ids)
        for name in ("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id"):
            ids |= _ids(getattr(tokenizer, name)) | _ids(self.generation_config.get(name))
        for token_id, token in tokenizer.added_tokens_decoder.items():
            is_delimiter = token.special and token.content in templates
            if is_delimiter or re.fullmatch(self.family.image_markers, token.content):
                ids.add(token_id)
        return ids
