"""The process of a rank other than 0. It keeps no state but its share of the cache."""

from foveal.engine.worker import load_or_report, prepare_process, run_and_exit
from foveal.utils import process


def main() -> None:
    leader = process.connect()
    prepare_process()
    import torch

    from foveal.engine.parallel.communication import join, plan_rank, with_tensors

    settings, checkpoint, rank, store = leader.receive()
    size = settings.tensor_parallel_size
    with load_or_report(leader):
        loader = plan_rank(settings, checkpoint, rank)
        leader.send(loader.budget.capacity)
        decoder, tower = loader.load(leader.receive())
    leader.send(None)
    join(store, rank, size, decoder)

    with torch.inference_mode():
        while True:
            order = leader.receive()
            if isinstance(order, bytes):
                decoder(*with_tensors(order, decoder.kernels.device))
                continue
            assert tower
            try:
                leader.send([embeddings.cpu() for embeddings in tower.encode(order)])
            except Exception as error:  # one tile's fault, which leaves the ranks in step
                if decoder.kernels.device.type == "cuda":
                    torch.cuda.synchronize()  # raises if the context is lost
                leader.send(RuntimeError(str(error)))


if __name__ == "__main__":
    run_and_exit(main, "A rank")
