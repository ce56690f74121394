"""Works out one question's probabilities from those of a few tokens."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

from foveal.protocol.decisions import Distribution

Tokens = tuple[int, ...]
Spelling = tuple[int, Tokens]  # an option's index, and one way to write it

_NEGLIGIBLE = 1e-3  # a fork with a smaller share of the answer is split evenly, and never asked
_MAX_CHECKS = 2  # of the tokens after the one that tells an option from the others
_LEAST_PROBABILITY = 1e-300  # so that no sum is 0


@dataclass(frozen=True)
class Fork:
    """The start of an answer, after which the model is asked for its next token."""

    token_ids: Tokens
    spellings: Sequence[Spelling]  # those that begin with it
    probability: float = 1
    share: float = 1  # of the answer, were it held to the options
    num_checks: int = 0  # since one option was left

    @property
    def next_token_ids(self) -> Tokens:
        depth = len(self.token_ids)
        return tuple({tokens[depth]: None for _, tokens in self.spellings if len(tokens) > depth})

    @property
    def options(self) -> set[int]:
        return {option for option, _ in self.spellings}


class Tally:
    """Adds up the probability of each option's spellings.

    The model is asked where they part, and not about the tokens that all of them share. It is also
    asked just after that, since an answer that begins "The" need not go on as "The Louvre".
    """

    def __init__(self, num_options: int) -> None:
        self._probabilities = [_LEAST_PROBABILITY] * num_options

    def begin(self, spellings: Sequence[Spelling]) -> list[Fork]:
        """Returns the forks to ask the model about first."""
        return list(self._follow(Fork((), spellings)))

    def divide(self, fork: Fork, logprobs: Mapping[int, float]) -> list[Fork]:
        """Takes the log-probabilities of a fork's `next_token_ids`, and returns the next forks."""
        depth = len(fork.token_ids)
        by_step: defaultdict[Tokens, list[Spelling]] = defaultdict(list)  # its next token, or none
        for option, tokens in fork.spellings:
            by_step[tokens[depth : depth + 1]].append((option, tokens))

        weights: dict[Tokens, float] = {(i,): math.exp(logprob) for i, logprob in logprobs.items()}
        if () in by_step:  # an option ends here, as "cat" does within "cat food"
            weights[()] = max(0, 1 - sum(weights.values()))
        total = sum(weights.values()) + _LEAST_PROBABILITY

        forks: list[Fork] = []
        for step, weight in weights.items():
            branch = Fork(
                token_ids=fork.token_ids + step,
                spellings=by_step[step],
                probability=fork.probability * weight,
                share=fork.share * weight / total,
                num_checks=fork.num_checks + (len(fork.options) == 1),
            )
            forks += self._follow(branch)
        return forks

    def distribution(self) -> Distribution:
        total = sum(self._probabilities)
        probabilities = tuple(probability / total for probability in self._probabilities)
        return Distribution(probabilities, confidence=min(1, max(self._probabilities)))

    def _follow(self, fork: Fork) -> Iterator[Fork]:
        """Yields a branch's next fork, or else counts the branch for its options."""
        options = fork.options
        if len(options) > 1:
            common = commonprefix([tokens for _, tokens in fork.spellings])  # noqa: RUF071
            fork = replace(fork, token_ids=tuple(common))
        if fork.next_token_ids and fork.share > _NEGLIGIBLE and fork.num_checks < _MAX_CHECKS:
            yield fork
            return
        for option in options:
            self._probabilities[option] += fork.probability / len(options)
