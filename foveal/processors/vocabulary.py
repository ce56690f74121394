"""Gives llguidance a model's vocabulary, spelled with the same bytes as the detokeniser uses.

`llguidance.hf.from_tokenizer` does not serve. It takes every added token in angle brackets for a
special one, so no grammar could match Qwen's `<tool_call>`. It also drops the byte 0xFF, and
leaves the spaces of a Metaspace decoder undecoded.
"""

from typing import TYPE_CHECKING

from foveal.config.settings import Settings
from foveal.processors.base import Family
from foveal.processors.processor import Processor

if TYPE_CHECKING:
    from llguidance import LLTokenizer


def load_vocabulary(family: Family, settings: Settings) -> "LLTokenizer":
    """Returns the vocabulary, with the markers that the server's grammars have under `settings`."""
    return guidance_vocabulary(Processor(family, settings.chat_template, settings.reasoning_parser))


def guidance_vocabulary(processor: Processor) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    ends = sorted(i for i in processor.eos_token_ids if i < processor.vocab_size)
    return LLTokenizer(TokenizerWrapper(_Spellings(processor)), eos_token=ends)


class _Spellings:
    """A vocabulary, in the form that llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, processor: Processor) -> None:
        tokenizer = processor.tokenizer
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.token_bytes(i) for i in range(processor.vocab_size)]
        self.eos_token_id = min(processor.eos_token_ids)
        hidden = tokenizer.special_ids | tokenizer.structural_ids | processor.eos_token_ids
        self.special_token_ids = [
            i for i in hidden if i < len(self.tokens) and i not in processor.marker_ids
        ]
        hidden = frozenset(self.special_token_ids)
        self._ids = {text: i for i, text in enumerate(self.tokens) if text and i not in hidden}

    def __call__(self, data: bytes) -> list[int]:
        """Tokenises text that the grammar forces: as usual if that is exact, or else greedily."""
        return self._tokenize_exactly(data) or self._tokenize_greedily(data)

    def _tokenize_exactly(self, data: bytes) -> list[int] | None:
        text = self._tokenizer.verbatim(data.decode(errors="replace"))
        # Some tokenizers put a space before a text's first word, which a line break prevents.
        for ids in map(self._tokenizer.encode, (text, "\n" + text)):
            for start in range(min(3, len(ids))):
                spelled = [self.tokens[i] if i < len(self.tokens) else b"" for i in ids[start:]]
                if b"".join(spelled) == data and all(token in self._ids for token in spelled):
                    return ids[start:]
        return None

    def _tokenize_greedily(self, data: bytes) -> list[int]:
        """Takes the longest token each time, and skips a byte that begins none."""
        ids = []
        while data:
            size = next((n for n in range(min(len(data), 32), 0, -1) if data[:n] in self._ids), 0)
            if size:
                ids.append(self._ids[data[:size]])
            data = data[size or 1 :]
        return ids
