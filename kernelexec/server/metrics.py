"""What the server counts, for Prometheus."""

from __future__ import annotations

import functools
from collections.abc import Awaitable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from kernelexec.api.keeping.local import LocalKeeper
from kernelexec.result import Result


class Metrics:
    def __init__(self) -> None:
        self.keepers: list[LocalKeeper] = []  # One for each tenant.
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        responses = Counter("kernelexec_http_responses", "HTTP responses", ["status"], registry=registry)
        cells = Counter("kernelexec_cells", "Cells that ran", ["language", "status"], registry=registry)
        self._responses = functools.cache(responses.labels)
        self._cells = functools.cache(cells.labels)
        self._pending = Gauge("kernelexec_cells_pending", "Cells that are running or waiting", registry=registry)
        buckets = (0.005, 0.02, 0.1, 0.5, 2, 10, 30, 60, 90, 600)
        self._seconds = Histogram("kernelexec_cell_seconds", "Cells' wall time", buckets=buckets, registry=registry)
        awake = Gauge("kernelexec_sessions", "Open sessions that are not parked", registry=registry)
        awake.set_function(lambda: sum(len(keeper.awake) for keeper in self.keepers))
        parked = Gauge("kernelexec_parked_bytes", "The size of the snapshots in state_dir", registry=registry)
        parked.set_function(lambda: sum(keeper.store.used for keeper in self.keepers if keeper.store))

    def count_response(self, status: int) -> None:
        self._responses(status).inc()

    def count_cell(self, result: Result) -> None:
        self._cells(result.language, result.status.value).inc()
        self._seconds.observe(result.duration_ms / 1000)

    async def watch(self, cell: Awaitable[Result]) -> Result:
        with self._pending.track_inprogress():
            result = await cell
        self.count_cell(result)
        return result
