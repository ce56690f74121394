"""Compiles grammars in a thread beside the batch, and finds the tokens that they allow next."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray


class _Compilation:
    """One grammar's matcher, which may still be compiling. It is cancelled once nobody holds it."""

    def __init__(self, matcher: Future[Any]) -> None:
        self.matcher = matcher
        weakref.finalize(self, matcher.cancel)


class StructuredOutputGrammar:
    """One sequence's copy of an llguidance matcher."""

    def __init__(self, compilation: _Compilation) -> None:
        self._compilation = compilation
        self._num_consumed = 0

    @property
    def is_ready(self) -> bool:
        return self._compilation.matcher.done()

    def matcher_after(self, output_ids: Sequence[int]) -> Any:
        """Feeds the matcher the tokens that it has not seen, so a retried step changes nothing."""
        self._matcher.consume_tokens(output_ids[self._num_consumed :])
        self._num_consumed = len(output_ids)
        return self._matcher

    def count_allowed(self, output_ids: Sequence[int], draft: list[int]) -> int:
        """Returns how many of a draft's first tokens may follow the answer."""
        return int(self.matcher_after(output_ids).validate_tokens(draft))

    @cached_property
    def _matcher(self) -> Any:
        return self._compilation.matcher.result().deep_copy()


class StructuredOutputManager:
    """Compiles a grammar once for all the sequences that have it, such as a request's choices."""

    def __init__(self, load_vocabulary: Callable[[], Any]) -> None:
        self._load_vocabulary = load_vocabulary
        self._compiler = ThreadPoolExecutor(1, "foveal-grammars")
        self._slow_compiler = ThreadPoolExecutor(1, "foveal-slow-grammars")
        self._in_use: weakref.WeakValueDictionary[str, _Compilation] = weakref.WeakValueDictionary()

    def start_compiling(self, grammar: str, is_slow: bool = False) -> StructuredOutputGrammar:
        """Returns a grammar that is soon ready. Slow ones have a thread of their own."""
        compilation = self._in_use.get(grammar)
        if not compilation:
            compiler = self._slow_compiler if is_slow else self._compiler
            compilation = _Compilation(compiler.submit(self._compile, grammar))
            self._in_use[grammar] = compilation
        return StructuredOutputGrammar(compilation)

    def _compile(self, grammar: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)

    @cached_property
    def _vocabulary(self) -> Any:
        """The tokens' spellings, loaded for the first grammar, as most servers never get one."""
        return self._load_vocabulary()


def allocate_bitmask(num_rows: int, vocab_size: int) -> NDArray[np.int32]:
    from llguidance.numpy import allocate_token_bitmask

    return allocate_token_bitmask(num_rows, vocab_size)


def fill_bitmask(bitmask: NDArray[np.int32], matchers: Mapping[int, Any]) -> None:
    """Sets the bits of the tokens that each matcher allows next, in that matcher's row.

    The row of one that `is_error` afterwards would end the answer as if it were complete.
    """
    from llguidance.numpy import fill_next_token_bitmask_par

    pairs = [(matcher, row) for row, matcher in matchers.items()]
    fill_next_token_bitmask_par(_executor(), pairs, bitmask)


@cache
def _executor() -> Any:
    from llguidance import LLExecutor

    return LLExecutor()
