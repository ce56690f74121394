"""What a backend returns. A whole reply is the join of the pieces that a stream sends."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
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
class Piece:
    """Part of choice `index`, or all of it. A choice's last piece has its `finish_reason`."""

    index: int
    text: str
    finish_reason: FinishReason | None = None
    logprobs: tuple[Logprob, ...] = ()
    tool_calls: tuple[FunctionCall, ...] = ()
    reasoning: str = ""  # what the model wrote between its reasoning tags
    stop_reason: str | None = field(default=None, compare=False)  # the stop string that ended it
    token_ids: tuple[int, ...] = ()  # with `return_token_ids`
    prompt_token_ids: tuple[int, ...] = ()  # likewise, in a choice's first piece
    prompt_text: str | None = None  # with `return_prompt_text`, in a choice's first piece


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
    preview: str | None = None  # a small JPEG of the first image, as a data URL

    def as_json(self) -> dict[str, object]:
        pairs = zip(self.image_tokens, self.image_starts, strict=True)
        images = [{"tokens": count, "start": start} for count, start in pairs]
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
    """Joins each choice's runs of plain text, and those of plain reasoning. Its order is kept."""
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
    """Names the field of a piece that has text or reasoning, and nothing that needs its place."""
    has_more = piece.logprobs or piece.tool_calls or piece.finish_reason
    if has_more or bool(piece.text) == bool(piece.reasoning):
        return None
    return "text" if piece.text else "reasoning"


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
    )
