"""A request's state in the engine. Only the scheduler changes it."""

import itertools
from array import array
from collections import deque
from functools import cached_property
from typing import Literal

from foveal.config.cache import BLOCK_SIZE, CacheKind, count_blocks
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.scheduling.speculation import Draft, NgramProposer
from foveal.engine.structured_output import StructuredOutputGrammar
from foveal.protocol.lora import PlacedLora

_serials = itertools.count()


class SequenceGroup:
    """The sequences of one caller's request. The engine is divided fairly among groups."""

    def __init__(self, parent_id: int) -> None:
        self.parent_id = parent_id
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    @property
    def num_uncomputed(self) -> int:
        return sum(sequence.num_uncomputed for sequence in self.running)

    @property
    def num_prefill_tokens(self) -> int:
        """The tokens of its running prompts that the prefix cache did not have."""
        return sum(max(0, s.num_prompt_tokens - (s.num_cached or 0)) for s in self.running)


class Sequence:
    """One answer: its tokens so far, and where they are in the caches."""

    def __init__(
        self,
        request: EngineCoreRequest,
        max_model_len: int,
        grammar: StructuredOutputGrammar | None = None,
        group: SequenceGroup | None = None,
    ) -> None:
        self.request = request
        self.grammar = grammar
        self.group = group or SequenceGroup(request.id)
        self.serial = next(_serials)  # names it without keeping its prompt alive

        # Each step reads these. They are copied so that a large batch touches little memory.
        self.request_id = request.id
        self.prompt = request.prompt
        self.stop_token_ids = request.stop_token_ids
        self.position_shift = request.prompt.position_shift
        self.num_encoder_tiles = request.prompt.num_encoder_tiles

        self.token_ids = list(request.prompt.token_ids)
        self.num_prompt_tokens = len(self.token_ids)
        self.num_tokens = len(self.token_ids)  # with any that is still being sampled
        max_tokens = request.sampling.max_tokens or max_model_len
        self.max_num_tokens = min(max_model_len, self.num_tokens + max_tokens)
        self.is_running = False
        self.is_finished = False

        self.block_tables: dict[CacheKind, array[int]] = {}  # while it is running
        self.placed_lora: PlacedLora | None = None  # as of when it last started running
        self.hashes = list(request.prompt.block_hashes)  # one for each full block of `token_ids`
        self.num_computed = 0  # tokens that are, or will soon be, in the caches
        self.num_cached: int | None = None  # prompt tokens found in the prefix cache
        self.num_committed_blocks = 0  # that other sequences may share
        self.num_blocks_overtaken = 0  # by smaller sequences, while it did not fit

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[self.num_prompt_tokens :]

    @property
    def num_outputs(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_uncomputed(self) -> int:
        return self.num_tokens - self.num_computed

    @property
    def draft_room(self) -> int:
        """The most draft tokens that leave room for the token after them."""
        return self.max_num_tokens - self.num_tokens - 1

    @property
    def num_blocks_needed(self) -> int:
        return count_blocks(self.num_tokens)

    def append(self, token_id: int) -> Literal["stop", "length"] | None:
        """Adds a sampled token. If that ends the sequence, returns why."""
        self.token_ids.append(token_id)
        length = len(self.token_ids)
        if length % BLOCK_SIZE == 0:
            self.prompt.extend_hashes(self.hashes, self.token_ids)
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if length >= self.max_num_tokens else None

    def find_ngram_draft(self, max_length: int) -> Draft:
        draft = self._ngram_proposer.propose(self.token_ids, min(max_length, self.draft_room))
        token_ids = self.cut_draft(draft.token_ids)
        return Draft(token_ids, draft.chances[: len(token_ids)], draft.source)

    def cut_draft(self, token_ids: tuple[int, ...]) -> tuple[int, ...]:
        """Returns a draft short of any token that would end the answer or break its grammar."""
        going_on = list(itertools.takewhile(self._goes_on_after, token_ids))
        length = len(going_on)
        if self.grammar and going_on:
            length = self.grammar.count_allowed(self.output_ids, going_on)
        return token_ids[:length]

    def _goes_on_after(self, token_id: int) -> bool:
        return token_id not in self.stop_token_ids

    @cached_property
    def _ngram_proposer(self) -> NgramProposer:
        return NgramProposer(self.token_ids, self.request.prediction)
