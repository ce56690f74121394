"""Works out one question's probabilities from the probabilities of a few tokens."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

from foveal.protocol.decisions import Distribution

Tokens = tuple[int, ...]
Spelling = tuple[int, Tokens]  # an option's index, and one way to write it

_NEGLIGIBLE = 1e-3  # a fork with a smaller share of the answer is split evenly, and never asked


@dataclass(frozen=True)
class Fork:
    """The start of an answer, after which the spellings of several options part."""

    token_ids: Tokens
    spellings: Sequence[Spelling]  # those that begin with it
    share: float = 1  # of the answer, were it held to the options
    probability: float = 1  # were it free

    @property
    def next_token_ids(self) -> Tokens:
        depth = len(self.token_ids)
        return tuple({tokens[depth]: None for _, tokens in self.spellings if len(tokens) > depth})

    @property
    def options(self) -> set[int]:
        return {option for option, _ in self.spellings}


class Tally:
    """Divides the answer among the options, at each fork in their spellings.

    The model is asked only at forks. Between them, the answer is taken to go on as it must.
    """

    def __init__(self, num_options: int) -> None:
        self._shares = [0.0] * num_options
        self._probabilities = [0.0] * num_options

    def begin(self, spellings: Sequence[Spelling]) -> list[Fork]:
        """Returns the forks to ask the model about first."""
        return list(self._follow(Fork((), spellings)))

    def divide(self, fork: Fork, logprobs: Mapping[int, float]) -> list[Fork]:
        """Takes the log-probabilities of a fork's `next_token_ids`, and returns the next forks."""
        depth = len(fork.token_ids)
        by_token: defaultdict[int | None, list[Spelling]] = defaultdict(list)
        for option, tokens in fork.spellings:
            by_token[tokens[depth] if len(tokens) > depth else None].append((option, tokens))

        weights: dict[int | None, float] = {
            token_id: max(math.exp(logprob), math.ulp(0)) for token_id, logprob in logprobs.items()
        }
        if None in by_token:  # an option ends here, as "cat" does within "cat food"
            weights[None] = max(0, 1 - sum(weights.values()))
        total = sum(weights.values())

        forks: list[Fork] = []
        for token_id, weight in weights.items():
            branch = Fork(
                token_ids=fork.token_ids,
                spellings=by_token[token_id],
                share=fork.share * (weight / total),
                probability=fork.probability * weight,
            )
            forks += self._follow(branch)
        return forks

    def distribution(self) -> Distribution:
        total = sum(self._shares)
        probabilities = tuple(share / total for share in self._shares)
        best = probabilities.index(max(probabilities))
        return Distribution(probabilities, confidence=min(1, self._probabilities[best]))

    def _follow(self, branch: Fork) -> Iterator[Fork]:
        """Yields a branch's next fork, or else counts it for its options."""
        common = commonprefix([tokens for _, tokens in branch.spellings])  # noqa: RUF071
        fork = replace(branch, token_ids=tuple(common))
        options = fork.options
        if len(options) > 1 and fork.next_token_ids and fork.share > _NEGLIGIBLE:
            yield fork
            return
        for option in options:
            self._shares[option] += fork.share / len(options)
            self._probabilities[option] += fork.probability / len(options)
