"""The interface of whatever changes a batch's logits before a token is chosen."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from foveal.engine.scheduling.sequence import Sequence


@dataclass(slots=True)  # which is quicker to make than a NamedTuple
class Row:
    """What one row of logits predicts the next token of: a sequence, and then any draft tokens."""

    sequence: Sequence
    draft: tuple[int, ...] = ()

    @property
    def num_outputs(self) -> int:
        return self.sequence.num_outputs + len(self.draft)


class LogitsProcessor(ABC):
    """Changes the scores of the rows whose requests ask for it, without waiting for the device."""

    @abstractmethod
    def begin_batch(self, rows: list[Row], vocab_size: int) -> bool:
        """Prepares for rows that `apply` then takes step after step, and says if any needs it."""

    @abstractmethod
    def apply(self, scores: Tensor, rows: list[Row]) -> None:
        """Changes `scores`, which are [rows, vocabulary] in float32, in place."""

    def append(self, token_ids: Tensor) -> None:  # noqa: B027, as most read the sequences instead
        """Takes the token that was chosen for each row, which is still on the device."""

    def reset(self) -> None:  # noqa: B027
        """Drops whatever a step that failed half-way may have left wrong."""
