"""A request's state in the engine. Only the scheduler changes it."""

import itertools
from array import array
from collections import deque
from functools import cached_property
from typing import Literal

from foveal.config.cache import BLOCK_SIZE
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.scheduling.speculation import Drafter
from foveal.engine.structured_output import StructuredOutputGrammar
from foveal.protocol.prompt import PlacedTile

WORTHWHILE_CHUNK = 512  # tokens; a shorter one spends much of its time reading the weights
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
    """It copies what each step reads of its request, so a large batch touches little memory."""

    def __init__(
        self,
        request: EngineCoreRequest,
        max_model_len: int,
        grammar: StructuredOutputGrammar | None = None,
        group: SequenceGroup | None = None,
    ) -> None:
        self.request, self.grammar = request, grammar
        self.group = group or SequenceGroup(request.id)
        self.prompt, self.request_id = request.prompt, request.id
        self.stop_token_ids, self.wants_logprobs = request.stop_token_ids, request.sampling.logprobs
        self.position_shift = request.prompt.position_shift
        self.num_encoder_tiles = request.prompt.num_encoder_tiles
        self.serial = next(_serials)  # names it without keeping its prompt alive
        self.token_ids = list(request.prompt.token_ids)
        self.num_prompt_tokens = len(self.token_ids)
        self.num_tokens = len(self.token_ids)  # with any that is still being sampled
        max_tokens = request.sampling.max_tokens or max_model_len
        self.max_num_tokens = min(max_model_len, self.num_tokens + max_tokens)
        self.is_finished = False
        self.num_computed = 0  # tokens whose keys and values are, or will soon be, in `blocks`
        self.num_cached: int | None = None  # prompt tokens found in the prefix cache
        self.blocks = array("q")
        self.window_blocks = array("q")  # for the same tokens, if a layer has a window
        self.num_verified_blocks = 0  # those that finite logits came from, which may be shared
        self.num_blocks_overtaken = 0  # by smaller sequences, while it did not fit
        self.hashes = list(request.prompt.block_hashes)  # one for each full block of `token_ids`
        self.tiles_queried: set[bytes] = set()  # so that each counts once in the metrics
        self.paused_tile: bytes | None = None  # the key of a tile that is half encoded for it

    @cached_property
    def drafter(self) -> Drafter:
        return Drafter(self.token_ids, self.request.prediction)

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
    def num_blocks_needed(self) -> int:
        return -(-self.num_tokens // BLOCK_SIZE)

    @property
    def next_tiles(self) -> list[PlacedTile]:
        """The tiles that may have been encoded for its next chunk."""
        start = self.num_computed
        return list(self.prompt.tiles_between(start, start + WORTHWHILE_CHUNK))

    def append(self, token_id: int) -> Literal["stop", "length"] | None:
        """Adds a sampled token. If that ends the sequence, returns why."""
        self.token_ids.append(token_id)
        if (length := len(self.token_ids)) % BLOCK_SIZE == 0:
            self.prompt.extend_hashes(self.hashes, self.token_ids)
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if length >= self.max_num_tokens else None
