"""Lets the ranks learn of each other's failures before they enter a collective.

A rank that has failed would never join the others' next collective, and they would wait in it for
ever. So a vote comes before each collective and at the end of each step. A rank that fails goes
straight to its next vote, whichever that is, and all ranks leave the step there.

The votes go through pipes. NCCL would wait for the GPU, and gloo is many times slower.
"""

import os
from enum import Enum
from itertools import permutations

from foveal.errors import is_out_of_memory

# The path of the pipe from one rank to another.
Pipes = dict[tuple[int, int], str]


class _Vote(bytes, Enum):
    GO_ON = b"+"
    FAILED = b"!"
    OUT_OF_MEMORY = b"m"


class OtherRankError(RuntimeError):
    """Another rank has failed in this step, and all of them know it."""


def make_pipes(size: int) -> Pipes:
    """Makes a pipe for each pair of ranks, which lasts as long as this process."""
    pipes = {}
    for pair in permutations(range(size), 2):
        reader, _ = os.pipe()
        pipes[pair] = f"/proc/{os.getpid()}/fd/{reader}"
    return pipes


class Votes:
    """One rank's part in the votes."""

    def __init__(self, pipes: Pipes, rank: int) -> None:
        self._writers: list[int] = []
        self._readers: dict[int, int] = {}  # by the rank that writes
        for (source, target), path in pipes.items():
            if source == rank:
                self._writers.append(os.open(path, os.O_WRONLY))
            elif target == rank:
                self._readers[source] = os.open(path, os.O_RDONLY)

    def go_on(self) -> None:
        """Waits for every rank's vote, and raises OtherRankError if one has failed."""
        for rank, vote in self._exchange(_Vote.GO_ON).items():
            if vote is _Vote.OUT_OF_MEMORY:
                raise OtherRankError(f"rank {rank} is out of memory")
            if vote is _Vote.FAILED:
                raise OtherRankError(f"rank {rank} failed, and has logged why")

    def report(self, error: Exception) -> None:
        """Makes the other ranks leave the step that this one cannot finish."""
        self._exchange(_Vote.OUT_OF_MEMORY if is_out_of_memory(error) else _Vote.FAILED)

    def _exchange(self, vote: _Vote) -> dict[int, _Vote]:
        for writer in self._writers:
            os.write(writer, vote)
        return {rank: _Vote(os.read(reader, 1)) for rank, reader in self._readers.items()}
