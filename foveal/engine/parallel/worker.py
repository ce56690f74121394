"""The process of a rank other than 0. It has no scheduler, and runs what rank 0 sends it."""

import logging
from functools import partial
from typing import TYPE_CHECKING

from foveal.engine.parallel.votes import OtherRankError
from foveal.engine.worker import prepare_process, report_startup_failure, run_and_exit
from foveal.errors import brief, is_out_of_memory
from foveal.protocol.lora import PlacedLora
from foveal.utils import log_format, process

if TYPE_CHECKING:  # torch is imported only after `prepare_process`
    from foveal.engine.parallel.runner import RankRunner, TileShare
    from foveal.engine.runner.columns import BatchLayout


def main() -> None:
    log_format.log_to_stderr()
    rank_zero = process.connect()
    prepare_process()
    import torch

    runner = _start(rank_zero)
    with torch.inference_mode():
        while True:
            _handle_message(runner, rank_zero)


def _start(rank_zero: process.Channel) -> "RankRunner":
    from foveal.engine.parallel.runner import RankRunner

    settings, checkpoint, rank, sharing, store, pipes = rank_zero.receive()
    with report_startup_failure(rank_zero):
        runner = RankRunner(settings, checkpoint, rank, sharing)
        rank_zero.send(runner.estimate())
        runner.load()
        limits, promised_context = rank_zero.receive()
        rank_zero.send(runner.profile(limits, promised_context))
        cache_config = rank_zero.receive()
        runner.allocate(cache_config)
        rank_zero.send(None)
        runner.join(store, pipes)
        runner.capture_graphs(limits, cache_config)
    return runner


def _handle_message(runner: "RankRunner", rank_zero: process.Channel) -> None:
    """Takes a step's layout, some tiles, or an adapter to load."""
    from foveal.engine.parallel.runner import TileShare

    try:
        message = rank_zero.receive()
    except process.DroppedMessageError:  # only tiles are large
        rank_zero.send(MemoryError())
        return
    if isinstance(message, TileShare):
        _encode(runner, message, rank_zero)
    elif isinstance(message, PlacedLora):
        rank_zero.send(_load_lora(runner, message))
    else:
        _run_step(runner, message)


def _run_step(runner: "RankRunner", layout: "BatchLayout") -> None:
    """Runs one step. After a failure, rank 0 finds the request at fault by trying each alone."""
    from foveal.engine.runner.columns import PackedBatch
    from foveal.engine.runner.isolation import check_device

    embeds_dtype = runner.encoder_kernels.activation_dtype
    try:
        runner.run_step(partial(PackedBatch.empty, layout, embeds_dtype, runner.device))
    except OtherRankError:
        pass
    except Exception:
        logging.exception("A step failed on rank %d.", runner.rank)
        check_device(runner.device)


def _load_lora(runner: "RankRunner", placed: PlacedLora) -> Exception | None:
    try:
        runner.load_lora(placed)
    except Exception as error:
        return _for_rank_zero(runner, error)
    return None


def _for_rank_zero(runner: "RankRunner", error: Exception) -> Exception:
    """Returns an error that can be pickled. It raises if the failure has cost the device."""
    from foveal.engine.runner.isolation import check_device

    check_device(runner.device)
    return MemoryError() if is_out_of_memory(error) else RuntimeError(brief(error))


def _encode(runner: "RankRunner", share: "TileShare", rank_zero: process.Channel) -> None:
    """Replies with an error, or with the embeddings' shapes. It sends those if rank 0 has room."""
    import torch.distributed as dist

    assert runner.encoder_runner
    encoder = runner.encoder_runner.encoder
    try:
        embeddings = [x.contiguous() for x in encoder.encode(share.tiles, share.lora_slot)]
    except Exception as error:
        rank_zero.send(_for_rank_zero(runner, error))
        return
    rank_zero.send([(tensor.shape, tensor.dtype) for tensor in embeddings])
    has_room = rank_zero.receive()
    if has_room:
        for tensor in embeddings:
            dist.send(tensor, 0)


if __name__ == "__main__":
    run_and_exit(main, "A rank")
