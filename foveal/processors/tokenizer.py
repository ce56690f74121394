"""Converts text to token ids and back, so that nothing a user types becomes a structural token.

A tokenizer looks for its special tokens first and normalises the rest afterwards. So `escape`
breaks each typed one with a code point that the normaliser then removes. The prompt is still
tokenised whole, and the typed characters merge with their neighbours like any others.
"""

import re
from collections.abc import Collection

import tokenizers
from tokenizers import AddedToken, normalizers

from foveal.config.transformers_internals import get_byte_level_alphabet

# Unicode keeps these code points for a program's own use. A user's own U+FDD0 is escaped too.
_ESCAPE = "\ufdd0"
_BREAK = _ESCAPE + "\ufdd1"
_LITERAL = _ESCAPE + "\ufdd2"
_BYTE_LEVEL_ALPHABET = get_byte_level_alphabet()
_NEIGHBOURS = ("\ufdd3", "\ufdd4")  # words that no decoder changes, or joins to a token


def _add_unescaping(backend: tokenizers.Tokenizer, structural: Collection[AddedToken]) -> None:
    """Makes the normaliser remove the escapes, after the structural tokens have been matched."""
    steps = [normalizers.Replace(_BREAK, ""), normalizers.Replace(_LITERAL, _ESCAPE)]
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)
    # Structural tokens are matched before normalising, which would undo their escapes.
    backend.add_special_tokens(
        [
            AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for token in structural
            if token.normalized
        ]
    )


def _typed_token_pattern(spellings: Collection[str]) -> re.Pattern[str]:
    """Returns a regex for the first character of each of these tokens.

    It also matches a token's start at the end of a text, since the next part may complete it.
    """
    whole = _any_of(spellings)
    begun = _any_of({word[:i] for word in spellings for i in range(1, len(word))})
    firsts = re.escape("".join({word[0] for word in spellings})) or "<"
    return re.compile(rf"(?=[{firsts}])(?={whole}|(?:{begun})\s*\Z).", re.DOTALL)


def _any_of(words: Collection[str]) -> str:
    return "|".join(map(re.escape, words)) or "(?!)"


class Tokenizer:
    """Escapes, encodes and spells text with `backend`, which it modifies."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        structural_ids: Collection[int],
        placeholder: str | None = None,
    ) -> None:
        self._backend = backend
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        self.structural_ids = frozenset(structural_ids) & self._added.keys()
        structural = [self._added[i] for i in self.structural_ids]

        backend.no_truncation()
        backend.no_padding()
        _add_unescaping(backend, structural)
        spellings = {token.content for token in structural}
        if placeholder:  # Ovis2's is not in its vocabulary
            spellings.add(placeholder)
        self._typed = _typed_token_pattern(spellings)

        # Trying the decoder also finds a ByteLevel one inside a Sequence.
        self._decode = backend.decoder.decode if backend.decoder else " ".join
        self._is_byte_level = self._decode(["a\u0120b"]) == "a b"
        self._has_byte_fallback = self._decode(["a", "<0x41>"]) == "aA"
        self._before = self._decode(_NEIGHBOURS[:1])
        self._after = self._decode(_NEIGHBOURS).removeprefix(self._before)

    def escape(self, text: str) -> str:
        """Prepares text for `encode`, so that no part of it becomes a structural token."""
        return self._typed.sub(rf"\g<0>{_BREAK}", self.verbatim(text))

    def verbatim(self, text: str) -> str:
        """Prepares text for `encode`, leaving any special tokens in it as tokens."""
        # JSON can carry half of a surrogate pair, which is no character and cannot be tokenised.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return text.replace(_ESCAPE, _LITERAL)

    def unescape(self, text: str) -> str:
        return text.replace(_BREAK, "").replace(_LITERAL, _ESCAPE)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch call releases the GIL.
        batch = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def cut(self, text: str, max_tokens: int, keeps_end: bool) -> tuple[str, int]:
        """Returns the start or the end of a user's text that has at most this many tokens.

        It also returns how many that has.
        """
        escaped = self.escape(text)
        (encoding,) = self._backend.encode_batch([escaped], add_special_tokens=False)
        offsets = encoding.offsets
        if len(offsets) <= max_tokens:
            return text, len(offsets)
        # The cut is at the nearest token that is dropped, as several may share one character.
        if keeps_end:
            return self.unescape(escaped[offsets[-max_tokens - 1][1] :]), max_tokens
        return self.unescape(escaped[: offsets[max_tokens][0]]), max_tokens

    def token_bytes(self, token_id: int) -> bytes:
        """Returns a token's bytes, which may be part of a character. Padding ids give none."""
        if token_id in self.special_ids or (token_id in self._added and self._is_byte_level):
            return str(self._added[token_id].content).encode()
        token: str = self._backend.id_to_token(token_id) or ""
        if self._is_byte_level or not token:
            try:
                return bytes(_BYTE_LEVEL_ALPHABET[letter] for letter in token)
            except KeyError:  # the decoder leaves such a token as it is
                return token.encode()
        if self._has_byte_fallback and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        # Decoders treat a text's first and last tokens specially, so it goes between two others.
        text: str = self._decode([_NEIGHBOURS[0], token, _NEIGHBOURS[1]])
        return text.removeprefix(self._before).removesuffix(self._after).encode()
