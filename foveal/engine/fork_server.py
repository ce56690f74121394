"""The process that engines are forked from, so that a load on demand imports no library."""

import gc
import os
from functools import partial
from importlib import import_module
from typing import NoReturn

from foveal.engine.worker import import_torch, run_and_exit, run_engine
from foveal.utils import log_format, process
from foveal.utils.fork_server import serve_forks


def main() -> None:
    log_format.log_to_stderr()
    parent = process.connect()
    # torch's usual look for a GPU would start CUDA here, and no fork could then use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import_torch()
    import_module("foveal.engine.startup")
    import_module("foveal.kernels.cpu")
    gc.freeze()  # so that the forks go on sharing these objects' pages
    serve_forks(parent, _run_fork)


def _run_fork(server: process.Channel) -> NoReturn:
    run_and_exit(partial(run_engine, server), "The engine")


if __name__ == "__main__":
    run_and_exit(main, "The engines' fork server")
