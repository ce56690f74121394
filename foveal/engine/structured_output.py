"""Says which tokens a grammar allows next. Compiling is done beside the batch, in a thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray


class StructuredOutputGrammar:
    def __init__(self, matcher: Future[Any]) -> None:
        self._matcher, self._num_read = matcher, 0

    @property
    def is_ready(self) -> bool:
        return self._matcher.done()

    def cancel(self) -> None:
        self._matcher.cancel()

    def forbidden(self, output_ids: Sequence[int]) -> NDArray[np.bool_]:
        """For each token, whether it may not follow these. Asking twice changes nothing."""
        matcher = self._matcher.result()
        matcher.consume_tokens(output_ids[self._num_read :])
        self._num_read = len(output_ids)
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        if matcher.is_error():  # its mask would end the answer as if it were whole
            raise ValueError(f"the grammar cannot go on: {matcher.get_error()}")
        return np.equal(allowed, 0)


class StructuredOutputManager:
    def __init__(self, load_vocabulary: Callable[[], Any]) -> None:
        self._load_vocabulary = load_vocabulary
        self._compiler = ThreadPoolExecutor(1, "foveal-grammars")

    def start_compiling(self, grammar: str) -> StructuredOutputGrammar:
        return StructuredOutputGrammar(self._compiler.submit(self._compile, grammar))

    def _compile(self, grammar: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)

    @cached_property
    def _vocabulary(self) -> Any:
        """Made for the first grammar, as most servers never meet one."""
        return self._load_vocabulary()
