"""The runners of tensor parallelism. Rank 0's repeats each call on the other ranks."""

import logging
import math
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from foveal.config.cache import CacheConfig
from foveal.config.checkpoint import Checkpoint
from foveal.config.scheduler import SchedulerConfig
from foveal.config.settings import Settings
from foveal.config.sharing import Sharing
from foveal.engine.parallel.communication import allocate_like, broadcast, join_group
from foveal.engine.parallel.votes import OtherRankError, Pipes, Votes, make_pipes
from foveal.engine.runner.columns import PackedBatch
from foveal.engine.runner.model_runner import ModelRunner
from foveal.errors import ConfigError, brief
from foveal.kernels.reference import Step
from foveal.models.interfaces import VisionEncoder
from foveal.protocol.lora import PlacedLora
from foveal.protocol.prompt import Tile
from foveal.utils.process import ChildProcess

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class TileShare(NamedTuple):
    """The tiles that one rank is to encode."""

    tiles: list[Tile]
    lora_slot: int


class RankRunner(ModelRunner):
    """Runs one shard of the model, and sums its layers' results with the other ranks'."""

    cpu_slice_seconds = math.inf  # the other ranks' encoders could not pause with this one

    _votes: Votes

    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, rank: int, sharing: Sharing | None = None
    ) -> None:
        if sys.platform != "linux":
            raise ConfigError("--tensor-parallel-size needs Linux; leave it out.")
        super().__init__(settings, checkpoint, rank, sharing)
        self.rank = rank
        self.size = settings.tensor_parallel_size

    def join(self, store: str, pipes: Pipes) -> None:
        """Blocks until every rank has joined."""
        self._votes = Votes(pipes, self.rank)
        join_group(store, self.rank, self.size, self.device)

    def run_step(self, make_batch: Callable[[], PackedBatch]) -> Tensor:
        """Runs the model on rank 0's batch. If that raises on one rank, it raises on them all."""
        try:
            packed = make_batch()
            self._run_collective(partial(broadcast, packed))
            logits = super().forward(packed)
        except OtherRankError:
            raise
        except Exception as error:
            self._votes.report(error)
            raise
        self._votes.go_on()
        return logits

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        # Each rank profiles alone, before it joins, so one that fails leaves no other waiting.
        if dist.is_initialized():
            add_up = partial(dist.all_reduce, partial_sum)
            self.kernels.run_captured(partial(self._run_collective, add_up))
        return partial_sum

    def capture(self, step: Step) -> Step:
        replay = super().capture(step)
        if self.device.type == "cuda":  # its graph holds the all-reduces, but not their votes
            return partial(self._run_collective, replay)
        return replay

    def agree_on(self, objection: str | None) -> str | None:
        objections: list[str | None] = [None] * self.size
        dist.all_gather_object(objections, objection and f"{objection} on rank {self.rank}")
        return next(filter(None, objections), None)

    def _run_collective(self, collective: Callable[[], Result]) -> Result:
        self._votes.go_on()
        try:
            return collective()
        except Exception as error:  # the other ranks are inside it, where no vote reaches them
            _stop_engine(f"A collective failed on rank {self.rank} ({brief(error)})")


class TensorParallelRunner(RankRunner):
    """Rank 0. `foveal.engine.parallel.worker` is the other side of each exchange."""

    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, sharing: Sharing | None = None
    ) -> None:
        super().__init__(settings, checkpoint, rank=0, sharing=sharing)
        # No kill can leave a nameless file behind, and torch's TCP store would query the DNS.
        self._store = f"/proc/{os.getpid()}/fd/{os.memfd_create('foveal-ranks')}"
        self._pipes = make_pipes(self.size)
        self._workers = [_WorkerProcess(rank) for rank in range(1, self.size)]
        for worker in self._workers:
            worker.send((settings, checkpoint, worker.rank, sharing, self._store, self._pipes))

    def estimate(self) -> SchedulerConfig:
        return _smallest_limits([super().estimate(), *self._gather()])

    def load(self) -> None:
        super().load()
        runner = self.encoder_runner
        if runner:
            runner.encoder = _DataParallelEncoder(runner.encoder, self._workers, self.device)

    def profile(self, limits: SchedulerConfig, promised_context: int | None = None) -> CacheConfig:
        self._send_to_all((limits, promised_context))
        return _smallest_caches([super().profile(limits, promised_context), *self._gather()])

    def allocate(self, config: CacheConfig) -> None:
        self._send_to_all(config)
        super().allocate(config)
        self._gather()
        self.join(self._store, self._pipes)

    def describe(self, limits: SchedulerConfig, config: CacheConfig) -> str:
        return f"Rank 0 of {self.size}: {super().describe(limits, config)}"

    def load_lora(self, placed: PlacedLora) -> None:
        try:
            self._send_to_all(placed)
        except EOFError:
            _stop_engine("A rank was lost")
        try:
            super().load_lora(placed)
        finally:  # unread replies would be taken for those of the next call
            errors = [error for error in self._gather() if error]
        if errors:
            raise errors[0]

    def forward(self, packed: PackedBatch) -> Tensor:
        try:
            self._send_to_all(packed.layout)
        except EOFError:
            _stop_engine("A rank was lost")
        return self.run_step(lambda: packed)

    def _send_to_all(self, message: object) -> None:
        for worker in self._workers:
            worker.send(message)

    def _gather(self) -> list[Any]:
        return [worker.receive() for worker in self._workers]


class _WorkerProcess:
    """Another rank's process. A thread reads its replies, so its loss is noticed at any time."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._child = ChildProcess("foveal.engine.parallel.worker")
        self.send = self._child.send
        self.send_large = self._child.send_large
        self._replies: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._listen, name="foveal-rank", daemon=True).start()

    def receive(self) -> Any:
        reply = self._replies.get()
        if isinstance(reply, ConfigError):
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
        self._local = local
        self._workers = workers
        self._device = device

    def encode(self, tiles: list[Tile], lora_slot: int = 0) -> list[Tensor]:
        shares = _divide(tiles, len(self._workers) + 1)
        busy_workers = []
        try:
            for worker, share in zip(self._workers, shares[1:], strict=True):
                if share:
                    worker.send_large(TileShare([tiles[i] for i in share], lora_slot))
                    busy_workers.append(worker)
            results = self._local.encode([tiles[i] for i in shares[0]], lora_slot)
        finally:  # unread replies would be taken for those of the next call
            replies = [self._collect(worker) for worker in busy_workers]
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
            results += reply
        by_index = dict(zip(chain.from_iterable(shares), results, strict=True))
        return [by_index[i] for i in range(len(tiles))]

    def merge(self, tile: Tile, parts: list[Tensor]) -> Tensor:
        return self._local.merge(tile, parts)

    def encode_blank(self, num_pixels: int) -> None:
        self._local.encode_blank(num_pixels)

    def _collect(self, worker: _WorkerProcess) -> list[Tensor] | Exception:
        """Takes a rank's embeddings from device to device, once there is room for them."""
        reply: list[tuple[torch.Size, torch.dtype]] | Exception = worker.receive()
        if isinstance(reply, Exception):
            return reply
        try:
            embeddings = allocate_like(reply, self._device)
        except Exception as error:
            worker.send(False)
            return error
        worker.send(True)
        try:
            for tensor in embeddings:
                dist.recv(tensor, worker.rank)
        except Exception as error:  # that rank is still sending
            _stop_engine(f"Rank {worker.rank}'s embeddings did not arrive ({brief(error)})")
        return embeddings


def _divide(tiles: list[Tile], num_ranks: int) -> list[list[int]]:
    """Returns each rank's indices, giving the largest tile left to the rank with fewest pixels."""
    shares: list[list[int]] = [[] for _ in range(num_ranks)]
    for index in sorted(range(len(tiles)), key=lambda i: -tiles[i].num_pixels):
        min(shares, key=lambda share: sum(tiles[i].num_pixels for i in share)).append(index)
    return shares


def _smallest_limits(configs: list[SchedulerConfig]) -> SchedulerConfig:
    """Returns limits that every rank can meet."""
    columns = zip(*map(astuple, configs), strict=True)
    return SchedulerConfig(*map(min, columns))


def _smallest_caches(configs: list[CacheConfig]) -> CacheConfig:
    """Returns sizes that every rank has room for, since a block has the same index on them all."""
    pools = {
        kind: min((config.pools[kind] for config in configs), key=lambda pool: pool.num_blocks)
        for kind in configs[0].pools
    }
    max_model_len = min(config.max_model_len for config in configs)
    return CacheConfig(max_model_len, pools, configs[0].window)


def _stop_engine(cause: str) -> NoReturn:
    """Ends all the ranks, to be restarted. Once out of step, they would wait for ever."""
    logger.error("%s, so the engine stops.", cause)
    os._exit(1)
