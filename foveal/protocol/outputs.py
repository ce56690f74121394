"""What a backend returns. A whole reply is the join of the pieces that a stream sends."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls", "repetition"]


@dataclass(frozen=True)
class Logprob:
    token: str
    token_bytes: bytes
    logprob: float
    top: Sequence["Logprob"] = ()


class PackedLogprobs(Sequence[Logprob]):
    """A token's alternatives as three plain tuples, which the garbage collector stops tracking.

    As objects, a large reply's would make each full collection stall the server.
    """

    __slots__ = ("_columns",)

    def __init__(self, rows: Iterable[tuple[str, bytes, float]]) -> None:
        self._columns = tuple(zip(*rows, strict=True)) or ((), (), ())

    def __len__(self) -> int:
        return len(self._columns[0])

    def __iter__(self) -> Iterator[Logprob]:
        return map(Logprob, *self._columns)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]


@dataclass(frozen=True)
class FunctionCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class CallDelta:
    """The next part of a call's arguments. A call that never gets its last was cut short."""

    index: int  # among its choice's calls
    id: str
    name: str
    arguments: str
    is_first: bool = True
    is_last: bool = True


@dataclass(frozen=True)
class Piece:
    """Part of choice `index`, or all of it. A choice's last piece has its `finish_reason`."""

    index: int
    text: str
    finish_reason: FinishReason | None = None
    logprobs: tuple[Logprob, ...] = ()
    tool_calls: tuple[FunctionCall, ...] = ()  # whole, in the piece that finishes each
    reasoning: str = ""  # what the model wrote between its reasoning tags
    stop_reason: str | None = field(default=None, compare=False)  # the stop string that ended it
    token_ids: tuple[int, ...] = ()  # with `return_token_ids`
    prompt_token_ids: tuple[int, ...] = ()  # likewise, in a choice's first piece
    prompt_text: str | None = None  # with `return_prompt_text`, in a choice's first piece
    call_deltas: tuple[CallDelta, ...] = ()  # one at most for each call

    def in_order(self) -> Iterator[str | CallDelta]:
        """Yields the text and the calls' parts as they were written."""
        yield from (delta for delta in self.call_deltas if not delta.is_first)
        if self.text:
            yield self.text
        yield from (delta for delta in self.call_deltas if delta.is_first)


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    image_tokens: int
    accepted_prediction_tokens: int | None = None  # None without a prediction
    rejected_prediction_tokens: int | None = None


@dataclass(frozen=True)
class Reply:
    choices: tuple[Piece, ...]
    usage: Usage

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[FunctionCall, ...]:
        return self.choices[0].tool_calls

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.choices[0].finish_reason


@dataclass(frozen=True)
class Ranked:
    """A reranked document's place in the list that was given, and its score."""

    index: int
    score: float


@dataclass(frozen=True)
class Tokenized:
    """A prompt as the model would get it, which `/tokenize` and `foveal render` show."""

    text: str  # with each image expanded
    token_ids: list[int]
    image_tokens: list[int]
    image_starts: Sequence[int] = ()  # the index of each image's first token
    image_sizes: Sequence[tuple[int, int] | None] = ()  # each one's height and width, if known
    preview: str | None = None  # a small JPEG of the first image, as a data URL

    def as_json(self) -> dict[str, object]:
        images = []
        facts = zip(self.image_tokens, self.image_starts, self.image_sizes, strict=True)
        for count, start, size in facts:
            height, width = size or (None, None)
            images.append({"tokens": count, "start": start, "width": width, "height": height})
        fields: dict[str, object] = {
            "count": len(self.token_ids),
            "images": images,
            "prompt": self.text,
            "tokens": self.token_ids,
        }
        if self.preview:
            fields["preview"] = self.preview
        return fields


def join(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    """Joins pieces into one for each choice."""
    by_choice: dict[int, list[Piece]] = {}
    for piece in pieces:
        by_choice.setdefault(piece.index, []).append(piece)
    return tuple(_join_choice(by_choice[index]) for index in sorted(by_choice))


def join_text(pieces: list[Piece]) -> list[Piece]:
    """Joins each choice's runs of plain text, of reasoning and of arguments. Its order is kept."""
    if len(pieces) == 1:
        return pieces
    runs: list[list[Piece]] = []
    last_runs: dict[int, list[Piece]] = {}  # by their choice
    for piece in pieces:
        run = last_runs.get(piece.index)
        kind = _kind_of_text(piece)
        if run and kind and kind == _kind_of_text(run[0]):
            run.append(piece)
        else:
            runs.append([piece])
            last_runs[piece.index] = runs[-1]
    return [_join_choice(run) for run in runs]


def _kind_of_text(piece: Piece) -> str | None:
    """Names the one kind of text in a piece, if it has nothing that needs its place."""
    has_edge = any(delta.is_first or delta.is_last for delta in piece.call_deltas)
    if has_edge or piece.tool_calls or piece.logprobs or piece.finish_reason:
        return None
    kinds = [name for name in ("text", "reasoning", "call_deltas") if getattr(piece, name)]
    return kinds[0] if len(kinds) == 1 else None


def _join_choice(pieces: list[Piece]) -> Piece:
    first = pieces[0]
    last = pieces[-1]
    return Piece(
        index=first.index,
        text="".join(piece.text for piece in pieces),
        finish_reason=last.finish_reason,
        logprobs=tuple(logprob for piece in pieces for logprob in piece.logprobs),
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
        reasoning="".join(piece.reasoning for piece in pieces),
        stop_reason=last.stop_reason,
        token_ids=tuple(token_id for piece in pieces for token_id in piece.token_ids),
        prompt_token_ids=first.prompt_token_ids,
        prompt_text=first.prompt_text,
        call_deltas=tuple(_join_deltas(pieces)),
    )


def _join_deltas(pieces: list[Piece]) -> Iterator[CallDelta]:
    all_deltas = (delta for piece in pieces for delta in piece.call_deltas)
    for _, group in groupby(all_deltas, key=lambda delta: delta.index):
        deltas = list(group)
        arguments = "".join(delta.arguments for delta in deltas)
        yield replace(deltas[0], arguments=arguments, is_last=deltas[-1].is_last)
