"""Requests for embeddings and scores, in types that belong to no wire format.

An input is a chat, most often of one message, so that its media go the way of any chat's.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foveal.protocol.chat import Chat
from foveal.protocol.completion import RawPrompts
from foveal.protocol.outputs import Ranked

Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class Truncation:
    """Allows an input's text to be cut. Its images and its template's markers are always kept."""

    max_tokens: int | None = None  # of the whole prompt. None: the context.
    keeps_end: bool = False
    param: str = "truncate_prompt_tokens"  # the field that states `max_tokens`, for errors


@dataclass(frozen=True, kw_only=True)
class EmbedRequest:
    """Asks for a vector of each input."""

    inputs: tuple[Chat | RawPrompts, ...]  # a RawPrompts has one list of token ids
    input_type: str | None = None  # the name of one of the checkpoint's prompts
    input_type_param: str = "input_type"
    instruction: str | None = None  # a prompt of the caller's own
    keeps_endings: bool = False  # the chats' own, which otherwise end as the checkpoint has it
    dimensions: int | None = None
    dimensions_param: str = "dimensions"
    normalize: bool | None = None  # None: as the checkpoint has it
    truncation: Truncation | None = None


@dataclass(frozen=True, kw_only=True)
class ScoreRequest:
    """Asks how well each document fits its query. There is one query for all, or one for each."""

    queries: tuple[Chat, ...]
    documents: tuple[Chat, ...]
    instruction: str | None = None
    use_activation: bool = True  # a reranker's score is a probability, and not a logit
    truncation: Truncation | None = None
    max_tokens_per_query: int | None = None  # of its own text
    max_tokens_per_doc: int | None = None

    @property
    def inputs(self) -> tuple[Chat, ...]:
        return self.queries + self.documents


PoolingRequest = EmbedRequest | ScoreRequest


def rank(scores: Vectors, top_n: int | None = None) -> list[Ranked]:
    """Returns the best `top_n` documents or all of them, best first. Ties keep their order."""
    order = np.argsort(-scores, kind="stable")[: top_n or None]
    return [Ranked(int(index), float(scores[index])) for index in order]


def normalized(vectors: Vectors) -> Vectors:
    """Returns each row with a length of one. A row of zeros stays as it is."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    unit_vectors: Vectors = vectors / np.maximum(lengths, 1e-12)
    return unit_vectors
