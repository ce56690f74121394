"""Decodes images in child processes, so that a crash in a native library costs one request."""

import threading
from queue import Empty, SimpleQueue

import numpy as np
from numpy.typing import NDArray

from foveal.child import Child
from foveal.errors import RequestError
from foveal.mm import formats

Pixels = NDArray[np.uint8]  # [height, width, 3]


class DecoderPool:
    """`decode` blocks. The pool grows to as many children as there are threads calling it."""

    def __init__(self, max_pixels: int, timeout: float = 60) -> None:
        self._max_pixels, self._timeout = max_pixels, timeout
        self._idle: SimpleQueue[Child] = SimpleQueue()
        self._children: set[Child] = set()
        self._idle.put(self._start())

    def decode(self, data: bytes) -> Pixels:
        kind = formats.identify(data)
        child = self._take()
        deadline = threading.Timer(self._timeout, child.kill)
        deadline.start()
        try:
            child.send((data, self._max_pixels))
            result: Pixels | RequestError = child.receive()
        except EOFError:
            self._end(child)
            raise RequestError(
                f"the {kind} decoder crashed or ran out of time on this file. Save it again as "
                "PNG or JPEG.",
                code="invalid_image",
            ) from None
        finally:
            deadline.cancel()
        self._idle.put(child)
        if isinstance(result, RequestError):
            raise result
        return result

    def close(self) -> None:
        for child in list(self._children):
            self._end(child)

    def _take(self) -> Child:
        try:
            while not (child := self._idle.get_nowait()).alive:
                self._end(child)
        except Empty:
            return self._start()
        return child

    def _start(self) -> Child:
        child = Child("foveal.mm.decode")
        self._children.add(child)
        return child

    def _end(self, child: Child) -> None:
        self._children.discard(child)
        child.close()
