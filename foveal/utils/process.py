"""Starts Python child processes that exchange pickles with their parent and never outlive it."""

import ctypes
import errno
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, LifoQueue
from typing import IO, Any, Protocol

from foveal.errors import RequestError, is_out_of_memory, out_of_memory

# Linux kills a child when the *thread* that started it ends, so one lasting thread starts them all.
_starter = ThreadPoolExecutor(1, "foveal-starter")
_PR_SET_PDEATHSIG = 1
_SKIP_BYTES = 2**16  # read at once from a message that is being dropped


class DroppedMessageError(MemoryError):
    """There was no memory for a large message. The next message can still be received."""


@dataclass(frozen=True)
class _LargeMessage:
    """Announces a pickle of this size."""

    num_bytes: int


class Channel:
    """A pair of pipes. Its calls block, and raise EOFError once the other side has gone."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, message: object) -> None:
        try:
            pickle.dump(message, self._writer, protocol=5)
            self._writer.flush()
        except (OSError, ValueError) as error:
            raise EOFError from error

    def send_large(self, message: object) -> None:
        """Sends a message so that a failed allocation, on either side, leaves the pipe usable.

        That costs each side a copy of it.
        """
        data = pickle.dumps(message, protocol=5)
        self.send(_LargeMessage(len(data)))
        try:
            self._writer.write(data)
            self._writer.flush()
        except (OSError, ValueError) as error:
            raise EOFError from error

    def receive(self) -> Any:
        try:
            message = pickle.load(self._reader)
            if isinstance(message, _LargeMessage):
                return self._receive_large(message.num_bytes)
        except (OSError, ValueError, pickle.UnpicklingError) as error:
            raise EOFError from error
        return message

    def close_pipes(self) -> None:
        for pipe in (self._writer, self._reader):
            with suppress(OSError):
                pipe.close()

    def _receive_large(self, num_bytes: int) -> Any:
        try:
            data = self._reader.read(num_bytes)  # which allocates before it reads
        except MemoryError:
            for start in range(0, num_bytes, _SKIP_BYTES):
                self._reader.read(min(_SKIP_BYTES, num_bytes - start))
            raise DroppedMessageError from None
        try:
            return pickle.loads(data)
        except Exception as error:
            if is_out_of_memory(error):
                raise DroppedMessageError from None
            raise


class Child(Protocol):
    """A ChildProcess, or a fork that stands in for one."""

    @property
    def pid(self) -> int: ...

    def send(self, message: object) -> None: ...

    def receive(self) -> Any: ...

    def kill(self) -> None: ...

    def close(self) -> str: ...


class ChildProcess(Channel):
    """Runs a module that calls `connect`.

    Unlike multiprocessing, it does not re-import `__main__`.
    """

    def __init__(self, module: str, pass_fds: Sequence[int] = ()) -> None:
        def start() -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=pass_fds,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C reaches only the parent, which shuts down in order
            )

        self._process = _starter.submit(start).result()
        assert self._process.stdout
        assert self._process.stdin
        super().__init__(self._process.stdout, self._process.stdin)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()

    def ran_out_of_memory(self) -> bool:
        """Says whether a child whose pipe has closed said so, or met the kernel's OOM killer."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        return self._process.returncode in (errno.ENOMEM, -signal.SIGKILL)

    def close(self) -> str:
        """Kills the process, and returns how it ended."""
        self.kill()
        status = self._process.wait()
        self.close_pipes()
        return describe_status(status)


def describe_status(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"signal {-status}"


class Interruption:
    """Lets another thread end a ProcessPool's call, by killing the child that works on it."""

    def __init__(self) -> None:
        self.is_set = False
        self._child: ChildProcess | None = None
        self._lock = threading.Lock()

    def set(self) -> None:
        with self._lock:
            self.is_set = True
            if self._child:
                self._child.kill()

    @contextmanager
    def watching(self, child: ChildProcess) -> Iterator[None]:
        """Raises EOFError if it is set before the block ends, as the child may then be dying."""
        with self._lock:
            self._child = child
            if self.is_set:
                child.kill()
        try:
            yield
        finally:
            with self._lock:
                self._child = None
        if self.is_set:
            raise EOFError


class ProcessPool:
    """Keeps children that call `serve`, one for each thread that is calling at the same time."""

    def __init__(self, module: str, timeout: float) -> None:
        self._module = module
        self._timeout = timeout
        # The child that was used last has the warmest caches.
        self._idle: LifoQueue[ChildProcess] = LifoQueue()
        self._children: set[ChildProcess] = set()

    def warm(self) -> None:
        """Starts a child ahead of the first call, unless there is one."""
        if not self._children:
            self._idle.put(self._start())

    def call(self, *args: Any, interruption: Interruption | None = None) -> Any:
        """Runs the child's function. Raises EOFError if that crashes, is late or is interrupted."""
        interruption = interruption or Interruption()
        child = self._take()
        started = time.monotonic()
        deadline = threading.Timer(self._timeout, child.kill)
        try:
            deadline.start()
            with interruption.watching(child):
                child.send(args)
                result = child.receive()
        except BaseException as error:
            was_stopped = interruption.is_set or time.monotonic() - started >= self._timeout
            is_lost = isinstance(error, EOFError) and not was_stopped
            ran_out = is_out_of_memory(error) or (is_lost and child.ran_out_of_memory())
            self._end(child)  # half a message may be left in its pipes
            if ran_out:
                raise out_of_memory() from None
            raise
        finally:
            deadline.cancel()
        self._idle.put(child)
        if isinstance(result, RequestError):
            raise result
        return result

    def close(self) -> None:
        for child in list(self._children):
            self._end(child)

    def _take(self) -> ChildProcess:
        try:
            while not (child := self._idle.get_nowait()).alive:
                self._end(child)
        except Empty:
            return self._start()
        return child

    def _start(self) -> ChildProcess:
        child = ChildProcess(self._module)
        self._children.add(child)
        return child

    def _end(self, child: ChildProcess) -> None:
        self._children.discard(child)
        child.close()


def serve(function: Callable[..., Any]) -> None:
    """Answers a ProcessPool's calls with `function`, in the child."""
    parent = connect()
    with suppress(EOFError):
        while True:
            try:
                parent.send(function(*parent.receive()))
            except RequestError as error:
                parent.send(error)
            except Exception as error:
                if is_out_of_memory(error):
                    os._exit(errno.ENOMEM)
                raise


def die_with_parent(parent_pid: int) -> None:
    """Has Linux kill this process when its parent ends, and exits if that has already happened."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:
            os._exit(0)


def connect() -> Channel:
    """Returns the child's channel to its parent, and sends all later prints to stderr."""
    die_with_parent(int(sys.argv[1]))
    # A service manager signals every process at once, but open requests still need this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    return channel
