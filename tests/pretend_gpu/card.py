"""The state of a pretend GPU: its memory, its queue of downloads, and the graph being captured."""

import time
import traceback
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

DEVICE = torch.device("cuda", 0)
_STORAGES = WeakIdKeyDictionary()  # of every card, as a module may cache a tensor for the next one


class BrokenRuleError(RuntimeError):
    """CUDA would have raised here, or given a wrong result."""


@contextmanager
def unwatched():
    """Lets torch run as it does on a CPU."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


class Card:
    def __init__(self, gib=80, capability=(9, 0), num_multiprocessors=132):
        self.total_memory = int(gib * 2**30)
        self.capability = capability
        self.num_multiprocessors = num_multiprocessors
        self.faults = []
        self.waits = []  # for all of the queue. Those for an event are counted apart
        self.num_event_waits = 0
        self.compiled = {}  # each specialisation of a kernel, and the code that first launched it
        self.num_replays = 0
        self.graph = None  # that is being captured
        self._downloads = WeakIdKeyDictionary()  # that are on their way, by their number
        self._num_downloads = 0
        self._used = 0
        self._peak = 0

    def holds(self, tensor):
        return _storage_of(tensor) in _STORAGES

    def take(self, tensor):
        """Makes a new tensor the card's."""
        storage = _storage_of(tensor)
        if storage not in _STORAGES:
            _STORAGES[storage] = True
            self._count_bytes(storage.nbytes())
            weakref.finalize(storage, self._count_bytes, -storage.nbytes())
        return tensor

    def start_download(self, tensor):
        self.refuse_capture("a download")
        self._num_downloads += 1
        self._downloads[_storage_of(tensor)] = self._num_downloads

    def check_arrived(self, tensor):
        if _storage_of(tensor) in self._downloads:
            self.fail("a download is read before the host has waited for it")

    def wait(self, cause="synchronize"):
        self.refuse_capture(f"a wait for {cause}")
        self.waits.append(f"{cause} in {find_caller()}")
        self._finish_downloads(self._num_downloads)

    def refuse_capture(self, what):
        if self.graph:
            self.fail(f"{what} cannot be captured")

    def fail(self, fault):
        self.faults.append(f"{fault}, in {find_caller()}")
        raise BrokenRuleError(self.faults[-1])

    def record(self, work):
        """Adds work that has just been done to the graph being captured, if there is one."""
        if self.graph:
            self.graph.work.append(work)

    def list_cuda_functions(self):
        """Returns what stands in for each function of `torch.cuda`."""
        major, minor = self.capability
        properties = SimpleNamespace(
            major=major,
            minor=minor,
            multi_processor_count=self.num_multiprocessors,
            # transformers chooses how to run experts from these, which are an H100's.
            clock_rate=1_980_000,
            memory_clock_rate=2_619_000,
            memory_bus_width=5120,
        )
        return {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "set_device": lambda _: None,
            "get_device_capability": lambda *_: self.capability,
            "get_device_properties": lambda *_: properties,
            "mem_get_info": lambda *_: (self.total_memory - self._used, self.total_memory),
            "memory_allocated": lambda *_: self._used,
            "memory_reserved": lambda *_: self._used,
            "max_memory_allocated": lambda *_: self._peak,
            "reset_peak_memory_stats": lambda *_: setattr(self, "_peak", self._used),
            "empty_cache": lambda: None,
            "synchronize": lambda *_: self.wait(),
            "graph_pool_handle": object,
            "is_current_stream_capturing": lambda: bool(self.graph),
            "graph": self._capture,
            "CUDAGraph": lambda: _Graph(self),
            "Event": lambda **_: _Event(self),
        }

    @contextmanager
    def _capture(self, graph, *_, **__):
        self.graph = graph
        try:
            yield
        finally:
            self.graph = None

    def _count_bytes(self, change):
        self._used += change
        self._peak = max(self._peak, self._used)

    def _finish_downloads(self, last):
        for storage, number in list(self._downloads.items()):
            if number <= last:
                del self._downloads[storage]


class _Graph:
    """Repeats the captured work on the same tensors, and none of the Python around it."""

    def __init__(self, card):
        self._card = card
        self.work = []

    def replay(self):
        self._card.num_replays += 1
        with unwatched(), torch.inference_mode():
            for work in self.work:
                work()


class _Event:
    def __init__(self, card):
        self._card = card

    def record(self):
        self._last_download = self._card._num_downloads
        self._seconds = time.perf_counter()

    def synchronize(self):
        self._card.refuse_capture("a wait for an event")
        self._card.num_event_waits += 1
        self._card._finish_downloads(self._last_download)

    def elapsed_time(self, later):
        return 1000 * (later._seconds - self._seconds)


def find_caller():
    """Names the innermost line of foveal or transformers that is running."""
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("foveal.", "transformers.")) and not module.endswith(".transfer"):
            return f"{module}:{line}"
    return "a test"
