"""The engine's process. It reads requests from its parent, steps, and sends back the outputs."""

import gc
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from foveal.engine.messages import Abort, EngineCoreRequest
from foveal.engine.output_buffer import OutputBuffer
from foveal.errors import ConfigError, brief
from foveal.utils import log_format, memory, process

_REST_SECONDS = 60
_GRAMMAR_POLL_SECONDS = 0.002  # while every request waits for its grammar to compile


def _listen(parent: process.Channel, inbox: SimpleQueue[Any]) -> None:
    try:
        while True:
            inbox.put(parent.receive())
    except EOFError:
        os._exit(0)
    except Exception:  # an engine that hears nothing more would only seem to hang
        logging.exception("The engine could not read a message.")
        os._exit(1)


def prepare_process() -> None:
    """Imports and tunes torch. Call it after `connect`, which keeps prints out of the pipe."""
    import_torch()
    from foveal.engine.runner import platform

    platform.tune_process()


def import_torch() -> None:
    """Imports torch and starts no thread, so that the process may still be forked."""
    # By default an OpenMP thread spins for milliseconds while it waits, which makes decoding twenty
    # times slower beside one busy process. The variable is read when torch loads.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "500")
    # Loading makes millions of long-lived objects, and collections would slow it down.
    gc.disable()
    import torch

    if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
        memory.leave_out_triton()
    from foveal.config.pretrained import silence_libraries

    silence_libraries()


@contextmanager
def report_startup_failure(parent: process.Channel) -> Iterator[None]:
    """Sends any exception to the parent as a ConfigError, and then ends the process."""
    try:
        yield
    except ConfigError as error:
        parent.send(error)
        raise SystemExit from None
    except Exception as error:
        logging.exception("The engine could not start.")
        parent.send(ConfigError(f"The engine could not start ({brief(error)}); run foveal doctor."))
        raise SystemExit from None
    gc.freeze()
    gc.enable()


def run_and_exit(work: Callable[[], None], name: str) -> NoReturn:
    try:
        work()
    except (EOFError, SystemExit):
        pass
    except BaseException:
        logging.exception("%s failed.", name)
    # A normal exit would wait for the listener's lock on the pipe, or for the other ranks.
    os._exit(1)


def _rest(inbox: "SimpleQueue[Any]") -> Any:
    """Waits for messages. After a while it returns the memory that was kept for the next step."""
    with suppress(Empty):
        return inbox.get(timeout=_REST_SECONDS)
    memory.trim()
    return inbox.get()


def main() -> None:
    log_format.log_to_stderr()
    run_engine(process.connect())


def run_engine(parent: process.Channel) -> None:
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(parent, inbox), daemon=True).start()

    prepare_process()
    from foveal.engine.startup import start_engine

    settings, checkpoint, promised_context, sharing = inbox.get()
    with report_startup_failure(parent):
        engine, ready = start_engine(settings, checkpoint, promised_context, sharing)
    parent.send(ready)

    buffer = OutputBuffer(parent.send)
    while True:
        messages: list[EngineCoreRequest | Abort] = [] if engine.has_work else _rest(inbox)
        while not inbox.empty():
            messages += inbox.get()
        for message in messages:
            if isinstance(message, Abort):
                engine.abort_request(message.id)
            else:
                engine.add_request(message)
        result = engine.step()
        buffer.put(result)
        if result.num_waiting and not result.outputs:
            time.sleep(_GRAMMAR_POLL_SECONDS)


if __name__ == "__main__":
    run_and_exit(main, "The engine")
