"""The process of a rank other than 0. It has no scheduler, and runs what rank 0 sends it."""

from foveal.engine.worker import prepare_process, report_startup_failure, run_and_exit
from foveal.utils import process


def main() -> None:
    rank_zero = process.connect()
    prepare_process()
    import torch

    from foveal.engine.parallel.communication import broadcast, empty_batch, join_group
    from foveal.engine.parallel.runner import RankRunner

    settings, checkpoint, rank, store = rank_zero.receive()
    with report_startup_failure(rank_zero):
        runner = RankRunner(settings, checkpoint, rank)
        rank_zero.send(runner.estimate())
        runner.load()
        limits, promised_context = rank_zero.receive()
        rank_zero.send(runner.profile(limits, promised_context))
        runner.allocate(cache_config := rank_zero.receive())
        rank_zero.send(None)
        join_group(store, rank, runner.size, runner.device)
        runner.capture_graphs(limits, cache_config)

    embeds_dtype = runner.encoder_kernels.activation_dtype
    with torch.inference_mode():
        while True:
            message = rank_zero.receive()  # a step's header, or a list of tiles
            if isinstance(message, bytes):
                broadcast(batch := empty_batch(message, embeds_dtype, runner.device))
                runner.forward(batch)
                continue
            assert runner.encoder_runner
            try:
                embeddings = runner.encoder_runner.encoder.encode(message)
                rank_zero.send([tensor.cpu() for tensor in embeddings])
            except Exception as error:  # a bad tile leaves the ranks in step, so they carry on
                if runner.device.type == "cuda":
                    torch.cuda.synchronize()  # raises if the context is lost
                rank_zero.send(RuntimeError(str(error)))


if __name__ == "__main__":
    run_and_exit(main, "A rank")
