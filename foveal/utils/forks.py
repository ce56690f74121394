"""Runs work in a fork of this process, where it can be stopped even inside a native library."""

import os
import pickle
import signal
from collections.abc import Callable
from enum import Enum, auto
from typing import NoReturn

from foveal.errors import RequestError, is_out_of_memory
from foveal.utils.process import die_with_parent


class Failure(Enum):
    OUT_OF_TIME = auto()
    CRASHED = auto()


def run_in_fork(work: Callable[[], object], cpu_seconds: float, niceness: int) -> object:
    """Returns the work's result, its RequestError, or a Failure. The caller has one thread only.

    A fork starts in milliseconds, so stopping one costs the next piece of work nothing.
    """
    reader, writer = os.pipe()
    parent_pid = os.getpid()
    pid = os.fork()
    if not pid:
        die_with_parent(parent_pid)
        os.nice(niceness)
        _work_and_exit(work, cpu_seconds, writer)
    os.close(writer)
    with open(reader, "rb") as pipe:
        result = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status == -signal.SIGPROF:
        return Failure.OUT_OF_TIME
    if status == -signal.SIGKILL:
        raise MemoryError
    return Failure.CRASHED if status else pickle.loads(result)


def _work_and_exit(work: Callable[[], object], cpu_seconds: float, writer: int) -> NoReturn:
    try:
        # A library's panic may quote a caller's text, which does not belong in the log.
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
        try:
            result = work()
        except RequestError as error:
            result = error
        with open(writer, "wb") as pipe:
            pickle.dump(result, pipe)
        os._exit(0)
    except Exception as error:
        if is_out_of_memory(error):
            signal.raise_signal(signal.SIGKILL)  # as the kernel would
    finally:
        os._exit(1)
