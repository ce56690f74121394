import pytest
import tokenizers
from tokenizers import decoders, models

from foveal.processors.tokenizer import Tokenizer

SENTENCEPIECE = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


@pytest.mark.parametrize(
    ("decoder", "tokens"),
    [
        (decoders.WordPiece(), ["the", "cat", "##s", "sat", ".", "<0x41>", "▁"]),
        (decoders.WordPiece(prefix="@@", cleanup=False), ["the", "cat", "@@s", ".", "##"]),
        (decoders.BPEDecoder(), ["the</w>", "cat", "s</w>", "sat"]),
        (decoders.Metaspace(replacement="_"), ["the", "_cat", "s", "_", "▁"]),
        (
            decoders.Sequence([*SENTENCEPIECE, decoders.Strip(" ", 1, 0)]),
            ["a", "▁", "▁b", "<0x0A>"],
        ),
        (decoders.Sequence(SENTENCEPIECE), ["a", "<0xC3>", "<0xA9>", "▁b"]),
        (decoders.ByteLevel(), ["a", "Ġb", "Ã", "©", "海 c"]),
        (None, ["the", "cat"]),
    ],
)
def test_tokens_are_spelled_as_their_decoder_spells_them(decoder, tokens):
    backend = tokenizers.Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}))
    if decoder:
        backend.decoder = decoder
    backend.add_tokens(["<box>"])
    ids = [*range(len(tokens) + 1), 0, len(tokens)]
    expected = backend.decode(ids)
    spelled = b"".join(map(Tokenizer(backend, ()).token_bytes, [*ids, 999])).decode()
    assert spelled.removeprefix(" ") == expected  # a decoder trims the start of a text
