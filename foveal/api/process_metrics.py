"""Prometheus's usual metrics of a process, for the server with its engines and decoders."""

from collections.abc import Iterator
from contextlib import suppress

import psutil
from prometheus_client import ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

_CPU = "process_cpu_seconds_total"
_RESIDENT = "process_resident_memory_bytes"
_VIRTUAL = "process_virtual_memory_bytes"


class ProcessTreeCollector(Collector):
    """Adds every descendant's time and memory. Descriptors stay the server's, as their limit is."""

    def __init__(self) -> None:
        self._server = ProcessCollector(registry=None)
        self._cpu_seconds = 0.0

    def collect(self) -> Iterator[Metric]:
        totals = dict.fromkeys((_CPU, _RESIDENT, _VIRTUAL), 0.0)
        server = psutil.Process()
        for process in [server, *server.children(recursive=True)]:
            with suppress(psutil.Error):  # it has just ended
                times = process.cpu_times()
                memory = process.memory_info()
                totals[_CPU] += times.user + times.system
                totals[_CPU] += times.children_user + times.children_system  # that have ended
                totals[_RESIDENT] += memory.rss
                totals[_VIRTUAL] += memory.vms
        # An orphan's time is lost, and a counter must not fall.
        self._cpu_seconds = totals[_CPU] = max(totals[_CPU], self._cpu_seconds)
        for metric in self._server.collect():
            metric.samples = [
                sample._replace(value=totals.get(sample.name, sample.value))
                for sample in metric.samples
            ]
            yield metric
