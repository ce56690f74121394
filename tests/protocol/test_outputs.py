"""A stream may join the pieces that are waiting, and its reader can tell only by their number."""

from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from foveal.protocol.outputs import FunctionCall, Logprob, Piece, join, join_text

TEXTS = st.sampled_from(["", "", "a", "b"])
PIECES = st.builds(
    Piece,
    index=st.integers(0, 1),
    text=TEXTS,
    reasoning=TEXTS,
    logprobs=st.sampled_from([(), (), (Logprob("a", b"a", -1),)]),
    tool_calls=st.sampled_from([(), (), (FunctionCall("1", "f", "{}"),)]),
    token_ids=st.tuples(st.integers(0, 9)),
)


def read(pieces, index):
    """Returns one choice's blocks, in the order that a wire format writes them."""
    parts = []
    for piece in pieces:
        if piece.index == index:
            parts += [("reasoning", letter) for letter in piece.reasoning]
            parts += [("text", letter) for letter in piece.text]
            parts += [("call", call.name) for call in piece.tool_calls]
    return [list(block) for _, block in groupby(parts, lambda part: part[0])]


@given(st.lists(PIECES, min_size=1))
def test_joining_keeps_every_choices_content_and_its_order(pieces):
    joined = join_text(pieces)
    assert join(joined) == join(pieces)
    assert [read(joined, index) for index in (0, 1)] == [read(pieces, index) for index in (0, 1)]
    assert [piece for piece in joined if piece.logprobs] == [p for p in pieces if p.logprobs]


def test_choices_that_take_turns_are_joined_up_to_their_ends():
    opening = Piece(0, "", prompt_token_ids=(1, 2))
    ending = Piece(0, "c", "stop")
    pieces = [opening, Piece(0, "a"), Piece(1, "x"), Piece(0, "b"), ending, Piece(1, "y")]
    assert join_text(pieces) == [opening, Piece(0, "ab"), Piece(1, "xy"), ending]
