"""Rank 0: an ordinary engine, whose decoder and tower call on the other ranks."""

import logging
import math
import os
import threading
from contextlib import suppress
from dataclasses import astuple, replace
from queue import SimpleQueue
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from foveal.config.checkpoint import Checkpoint
from foveal.config.settings import Settings
from foveal.engine.core import EngineCore
from foveal.engine.messages import Capacity, Ready
from foveal.engine.parallel.communication import join, plan_rank, split_off_tensors
from foveal.errors import ConfigError, brief
from foveal.models.decoder import Decoder
from foveal.models.vision.encoder import Tower
from foveal.protocol.prompt import Tile
from foveal.utils.process import ChildProcess

logger = logging.getLogger(__name__)


def _give_up(cause: str) -> NoReturn:
    """Ranks out of step would wait for ever. They end with this one, which is restarted."""
    logger.error("%s, so the engine stops.", cause)
    os._exit(1)


class _Follower:
    def __init__(self, rank: int) -> None:
        self.rank, self.child = rank, ChildProcess("foveal.engine.parallel.worker")
        self._replies: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._listen, name="foveal-rank", daemon=True).start()

    def receive(self) -> Any:
        if isinstance(reply := self._replies.get(), ConfigError):
            raise reply
        return reply

    def _listen(self) -> None:
        with suppress(EOFError):
            while not isinstance(reply := self.child.receive(), ConfigError):
                self._replies.put(reply)
            return self._replies.put(reply)
        _give_up(f"Rank {self.rank} was lost ({self.child.close()})")


class _Leading:
    """Stands in for one rank's decoder or tower."""

    def __init__(self, own: Decoder | Tower, followers: list[_Follower]) -> None:
        self._own: Any = own
        self._followers = followers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)


class _LeadingDecoder(_Leading):
    def __call__(self, *args: Any) -> Any:
        pickled, tensors = split_off_tensors(args)
        try:
            for follower in self._followers:
                follower.child.send(pickled)
            for tensor in tensors:
                dist.broadcast(tensor, 0)
            return self._own(*args)
        except Exception as error:
            _give_up(f"A step failed on rank 0 ({brief(error)})")


class _LeadingTower(_Leading):
    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        size, helpers = len(self._followers) + 1, self._followers[: len(tiles) - 1]
        for follower in helpers:
            follower.child.send(tiles[follower.rank :: size])
        try:
            dealt = [self._own.encode(tiles[::size])]
        finally:  # or the next call would get these
            replies = [follower.receive() for follower in helpers]
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
            dealt.append([embeddings.to(self.kernels.device) for embeddings in reply])
        return [dealt[i % size][i // size] for i in range(len(tiles))]


def load_engine(settings: Settings, checkpoint: Checkpoint) -> tuple[EngineCore, Ready]:
    size, loader = settings.tensor_parallel_size, plan_rank(settings, checkpoint, 0)
    # A file with no name, which no kill can leave behind. torch's TCP store would ask the DNS.
    store = f"/proc/{os.getpid()}/fd/{os.memfd_create('foveal-ranks')}"
    followers = [_Follower(rank) for rank in range(1, size)]
    for follower in followers:
        follower.child.send((settings, checkpoint, follower.rank, store))
    capacity = _least(loader.budget.capacity, *(follower.receive() for follower in followers))
    for follower in followers:
        follower.child.send(capacity)
    decoder, tower = loader.load(capacity)
    for follower in followers:
        follower.receive()
    join(store, 0, size, decoder)

    leading: list[Any] = [_LeadingDecoder(decoder, followers), None]
    if tower:
        tower.slices.seconds = math.inf  # the other ranks could not pause with it
        leading[1] = _LeadingTower(tower, followers)
        capacity = replace(capacity, num_encoders=size)
    engine, ready = loader.assemble(leading[0], leading[1], capacity)
    return engine, replace(ready, summary=f"Rank 0 of {size}: {ready.summary}")


def _least(*capacities: Capacity) -> Capacity:
    """A block or a state has the same number on every rank, so all need as many."""
    least: list[Any] = [
        None if None in values else min(values)
        for values in zip(*map(astuple, capacities), strict=True)
    ]
    return Capacity(*least)
