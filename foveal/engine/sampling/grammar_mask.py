"""Applies the grammars of structured outputs."""

import numpy as np
from torch import Tensor

from foveal.engine.sampling.logits_processor import LogitsProcessor, Row
from foveal.engine.structured_output import allocate_bitmask, fill_bitmask
from foveal.kernels.reference import Kernels
from foveal.kernels.transfer import upload


class GrammarMask(LogitsProcessor):
    """Rules out the tokens that a row's grammar does not allow next."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def begin_batch(self, rows: list[Row], vocab_size: int) -> bool:
        self._constrained = [index for index, row in enumerate(rows) if row.sequence.grammar]
        if not self._constrained:
            return False
        self._indices = upload(np.array(self._constrained, np.int64), self._kernels.device)
        return True

    def apply(self, scores: Tensor, rows: list[Row]) -> None:
        constrained = [rows[index] for index in self._constrained]
        bitmask = allocate_bitmask(len(constrained), vocab_size=scores.shape[1])
        matchers = {}  # by their row of the bitmask
        for number, row in enumerate(constrained):
            assert row.sequence.grammar
            if not row.draft:
                matchers[number] = row.sequence.grammar.matcher_after(row.sequence.output_ids)
        fill_bitmask(bitmask, matchers)

        # A sequence's draft rows follow its own. They get a copy, as not every grammar can go back.
        for number, row in enumerate(constrained):
            if not row.draft:
                matcher = matchers[number]
            else:
                if len(row.draft) == 1:
                    matcher = matcher.deep_copy()
                matcher.consume_token(row.draft[-1])
                fill_bitmask(bitmask, {number: matcher})
            if not matcher.is_error():
                continue
            if row.draft:  # checking a draft overlooks some rules, such as max_tokens
                bitmask[number] = 0  # the row then has no token, which ends the draft
            elif not row.sequence.is_finished:
                raise ValueError(f"the grammar cannot go on: {matcher.get_error()}")
        on_device = upload(bitmask.view(np.uint8), scores.device)
        self._kernels.apply_token_bitmask(scores, self._indices, on_device)
