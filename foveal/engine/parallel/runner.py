"""The runners of tensor parallelism. Rank 0's repeats each call on the other ranks."""

import logging
import math
import os
import sys
import threading
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from foveal.config.cache import CacheConfig
from foveal.config.checkpoint import Checkpoint
from foveal.config.scheduler import SchedulerConfig
from foveal.config.settings import Settings
from foveal.engine.parallel.communication import broadcast, join_group, write_header
from foveal.engine.runner.input_batch import PackedBatch
from foveal.engine.runner.model_runner import ModelRunner
from foveal.errors import ConfigError, brief
from foveal.models.interfaces import VisionEncoder
from foveal.protocol.prompt import Tile
from foveal.utils.process import ChildProcess

logger = logging.getLogger(__name__)

Config = TypeVar("Config", SchedulerConfig, CacheConfig)


class RankRunner(ModelRunner):
    """Runs one shard of the model, and sums its layers' results with the other ranks'."""

    cpu_slice_seconds = math.inf  # the other ranks' encoders could not pause with this one

    def __init__(self, settings: Settings, checkpoint: Checkpoint, rank: int) -> None:
        if sys.platform != "linux":
            raise ConfigError("--tensor-parallel-size needs Linux; leave it out.")
        super().__init__(settings, checkpoint, rank)
        self.rank, self.size = rank, settings.tensor_parallel_size

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        # Each rank profiles alone, before it joins, so one that fails leaves no other waiting.
        if dist.is_initialized():
            self.kernels.run_captured(partial(dist.all_reduce, partial_sum))
        return partial_sum

    def agree_on(self, objection: str | None) -> str | None:
        objections: list[str | None] = [None] * self.size
        dist.all_gather_object(objections, objection and f"{objection} on rank {self.rank}")
        return next(filter(None, objections), None)


class TensorParallelRunner(RankRunner):
    """Rank 0. `foveal.engine.parallel.worker` is the other side of each exchange."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint, rank=0)
        # No kill can leave a nameless file behind, and torch's TCP store would query the DNS.
        self._store = f"/proc/{os.getpid()}/fd/{os.memfd_create('foveal-ranks')}"
        self._workers = [_WorkerProcess(rank) for rank in range(1, self.size)]
        for worker in self._workers:
            worker.send((settings, checkpoint, worker.rank, self._store))

    def estimate(self) -> SchedulerConfig:
        return _smallest(super().estimate(), *self._gather())

    def load(self) -> None:
        super().load()
        if runner := self.encoder_runner:
            runner.encoder = _DataParallelEncoder(runner.encoder, self._workers, self.device)

    def profile(self, limits: SchedulerConfig, promised_context: int | None = None) -> CacheConfig:
        self._send_to_all((limits, promised_context))
        return _smallest(super().profile(limits, promised_context), *self._gather())

    def allocate(self, config: CacheConfig) -> None:
        self._send_to_all(config)
        super().allocate(config)
        self._gather()
        join_group(self._store, self.rank, self.size, self.device)

    def describe(self, limits: SchedulerConfig, config: CacheConfig) -> str:
        return f"Rank 0 of {self.size}: {super().describe(limits, config)}"

    def forward(self, packed: PackedBatch) -> Tensor:
        try:
            self._send_to_all(write_header(packed))
            broadcast(packed)
            return super().forward(packed)
        except Exception as error:
            _stop_engine(f"A step failed on rank 0 ({brief(error)})")

    def _send_to_all(self, message: object) -> None:
        for worker in self._workers:
            worker.send(message)

    def _gather(self) -> list[Any]:
        return [worker.receive() for worker in self._workers]


class _WorkerProcess:
    """Another rank's process. A thread reads its replies, so its loss is noticed at any time."""

    def __init__(self, rank: int) -> None:
        self.rank, self._child = rank, ChildProcess("foveal.engine.parallel.worker")
        self.send = self._child.send
        self._replies: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._listen, name="foveal-rank", daemon=True).start()

    def receive(self) -> Any:
        if isinstance(reply := self._replies.get(), ConfigError):
            raise reply
        return reply

    def _listen(self) -> None:
        with suppress(EOFError):
            while not isinstance(reply := self._child.receive(), ConfigError):
                self._replies.put(reply)
            if dist.is_initialized():  # rank 0 is waiting in a collective, and not for a reply
                _stop_engine(f"Rank {self.rank} failed ({reply})")
            self._replies.put(reply)
            return
        _stop_engine(f"Rank {self.rank} was lost ({self._child.close()})")


class _DataParallelEncoder:
    """Divides a step's tiles among the ranks, each of which has a whole vision encoder."""

    def __init__(
        self, local: VisionEncoder, workers: list[_WorkerProcess], device: torch.device
    ) -> None:
        self._local, self._workers, self._device = local, workers, device

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        own, *others = shares = _divide(tiles, len(self._workers) + 1)
        busy = [
            (worker, share) for worker, share in zip(self._workers, others, strict=True) if share
        ]
        for worker, share in busy:
            worker.send([tiles[i] for i in share])
        try:
            results = self._local.encode([tiles[i] for i in own])
        finally:  # unread replies would be taken for those of the next call
            replies = [worker.receive() for worker, _ in busy]
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
            results += [embeddings.to(self._device) for embeddings in reply]
        by_index = dict(zip(chain.from_iterable(shares), results, strict=True))
        return [by_index[i] for i in range(len(tiles))]

    def merge(self, tile: Tile, parts: list[Tensor]) -> Tensor:
        return self._local.merge(tile, parts)

    def encode_blank(self, num_pixels: int) -> None:
        self._local.encode_blank(num_pixels)


def _divide(tiles: list[Tile], num_ranks: int) -> list[list[int]]:
    """Returns each rank's indices, giving the largest tile left to the rank with fewest pixels."""
    shares: list[list[int]] = [[] for _ in range(num_ranks)]
    for index in sorted(range(len(tiles)), key=lambda i: -tiles[i].num_pixels):
        min(shares, key=lambda share: sum(tiles[i].num_pixels for i in share)).append(index)
    return shares


def _smallest(first: Config, *others: Config) -> Config:
    """Takes each field's minimum, because a block or a state has the same index on every rank."""
    columns = zip(astuple(first), *(astuple(other) for other in others), strict=True)
    values: list[Any] = [None if None in column else min(column) for column in columns]
    return type(first)(*values)


def _stop_engine(cause: str) -> NoReturn:
    """Ends all the ranks, to be restarted. Once out of step, they would wait for ever."""
    logger.error("%s, so the engine stops.", cause)
    os._exit(1)
