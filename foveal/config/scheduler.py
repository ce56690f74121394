"""The limits on one step's work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_num_pixels: int  # that one encoder takes in a step. It always takes at least one tile.
    num_encoders: int = 1  # one on each rank
    max_bidirectional_tokens: int = 1  # the longest span that has to be computed in one step
    max_draft_tokens: int = 0  # for one sequence in one step
    max_draft_rows: int = 0  # of a step that has drafts, with its sequences' own
    row_cost: float = 1  # what a row adds to a decode step, as a fraction of a lone row's time
    num_drafter_tokens: int = 0  # that the model's drafter may propose for a sequence
    drafter_cost: float = 0  # of one of its tokens, in the unit of `row_cost`
    is_pooling: bool = False  # each sequence ends with its prompt, which may fill the context
    # Then each prompt is computed whole and afresh, as its first tokens depend on its last.
    # One that is longer than `max_num_batched_tokens` has a step to itself.
    is_bidirectional: bool = False
    max_loras: int = 0  # the adapters that running sequences may have among them

    @property
    def max_num_rows(self) -> int:
        """The most rows of logits in a step."""
        return max(self.max_num_seqs, self.max_draft_rows)

    @property
    def max_small_seqs(self) -> int:
        """The most running sequences of a small request. On a CPU they add half to a step."""
        return max(4, self.max_num_seqs // 8)

    @property
    def max_small_tokens(self) -> int:
        """The most tokens that a small request has left to compute."""
        return max(128, self.max_num_batched_tokens // 4)
