"""Starts children as forks of a process that has already imported their libraries.

multiprocessing's own would re-import `__main__`, and its children could outlive a killed parent.
"""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from foveal.utils.process import Channel, ChildProcess, describe_status, die_with_parent

_IMPORT_SECONDS = 600  # after which the server counts as hung
_FORK = None  # a message. Any other is the id of a child to wait for.


class ForkServer:
    """The parent's side of a module that calls `serve_forks`. It is restarted if it is lost."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._link: _Link | None = None

    def warm(self) -> None:
        """Starts the server's process, unless it is running."""
        if not (self._link and self._link.child.alive):
            self.close()
            self._link = _Link(self._module)

    def fork(self) -> "ForkedProcess":
        """Blocks until the imports are done. Raises EOFError if the server dies or hangs."""
        self.warm()
        assert self._link
        return ForkedProcess(self._link)

    def close(self) -> None:
        """Ends the server, and so its children."""
        if self._link:
            self._link.child.close()
            self._link.socket.close()


class _Link:
    """One run of the server's process, and the socket that takes pipes to it."""

    def __init__(self, module: str) -> None:
        self._lock = threading.Lock()
        self.socket, far_end = socket.socketpair()
        with far_end:
            self.child = ChildProcess(module, pass_fds=[far_end.fileno()])
            self.child.send(far_end.fileno())

    def fork(self, descriptors: list[int]) -> int:
        """Returns the id of a new child, which reads the first descriptor and writes the second."""
        deadline = threading.Timer(_IMPORT_SECONDS, self.child.kill)
        with self._lock:
            deadline.start()
            try:
                socket.send_fds(self.socket, [b"."], descriptors)
                self.child.send(_FORK)
                return int(self.child.receive())
            except (OSError, EOFError):
                self.child.close()
                raise EOFError from None
            finally:
                deadline.cancel()

    def wait(self, pid: int) -> int:
        """Returns a child's exit status. Raises EOFError if the server has ended."""
        with self._lock:
            self.child.send(pid)
            return int(self.child.receive())


class ForkedProcess(Channel):
    """A fork, which is used as a ChildProcess is."""

    def __init__(self, link: _Link) -> None:
        self._link = link
        self._ending: str | None = None
        child_reads, parent_writes = os.pipe()
        parent_reads, child_writes = os.pipe()
        super().__init__(os.fdopen(parent_reads, "rb"), os.fdopen(parent_writes, "wb"))
        try:
            self.pid = link.fork([child_reads, child_writes])
            self._process = psutil.Process(self.pid)  # which never signals a later one of that id
        except (EOFError, psutil.Error):
            self.close_pipes()
            raise EOFError from None
        finally:
            os.close(child_reads)
            os.close(child_writes)

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()

    def close(self) -> str:
        """Kills the process, and returns how it ended."""
        if self._ending is None:
            self._ending = "the process that it was forked from ended"
            self.kill()
            with suppress(EOFError):
                self._ending = describe_status(self._link.wait(self.pid))
            self.close_pipes()
        return self._ending


def serve_forks(parent: Channel, work: Callable[[Channel], NoReturn]) -> None:
    """Runs `work` in a fork each time that the parent asks. Call it with no other thread."""
    own_pid = os.getpid()
    descriptors = socket.socket(fileno=parent.receive())
    while True:
        message = parent.receive()
        if message is not _FORK:
            _, status = os.waitpid(message, 0)
            parent.send(os.waitstatus_to_exitcode(status))
            continue
        _, (reads, writes), _, _ = socket.recv_fds(descriptors, 1, 2)
        pid = os.fork()
        if not pid:
            die_with_parent(own_pid)
            descriptors.close()
            parent.close_pipes()
            work(Channel(os.fdopen(reads, "rb"), os.fdopen(writes, "wb")))
        os.close(reads)
        os.close(writes)
        parent.send(pid)
