"""An engine's process with no model. It gives each sequence a token a step, at a GPU's pace."""

import time
from queue import SimpleQueue
from threading import Thread

from foveal.config.cache import CacheConfig, CacheKind, PoolSize
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.messages import (
    Abort,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    Ready,
    Token,
)
from foveal.engine.output_buffer import OutputBuffer
from foveal.utils import process

MAX_NUM_SEQS = 128
STEP_SECONDS = 0.008  # an estimate for an 8B model on an H100
_TOKEN_IDS = range(260, 300)  # whole words in the tests' tokenizer


def main() -> None:
    parent = process.connect()
    parent.receive()  # the settings
    limits = SchedulerConfig(MAX_NUM_SEQS, 8192, 0)
    parent.send(Ready(limits, CacheConfig(4096, {CacheKind.FULL: PoolSize(1)}), "scripted"))
    inbox: SimpleQueue[list[EngineCoreRequest | Abort]] = SimpleQueue()

    def listen() -> None:
        while True:
            inbox.put(parent.receive())

    Thread(target=listen, daemon=True).start()
    buffer = OutputBuffer(parent.send)
    num_left: dict[int, int] = {}  # each sequence's tokens
    while True:
        while not (num_left and inbox.empty()):
            for message in inbox.get():
                if isinstance(message, EngineCoreRequest):
                    num_left[message.id] = message.sampling.max_tokens or 1
        time.sleep(STEP_SECONDS - time.monotonic() % STEP_SECONDS)
        outputs = []
        for request_id, count in num_left.items():
            token = Token(_TOKEN_IDS[count % len(_TOKEN_IDS)])
            outputs.append(EngineCoreOutput(request_id, (token,), "length" if count == 1 else None))
        num_left = {request_id: count - 1 for request_id, count in num_left.items() if count > 1}
        buffer.put(EngineCoreOutputs(outputs, num_running=len(num_left)))


if __name__ == "__main__":
    main()
