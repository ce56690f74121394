"""The limits on one step's work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_num_pixels: int  # that one encoder takes in a step. It always takes at least one tile.
    num_encoders: int = 1  # one on each rank
