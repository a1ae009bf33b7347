"""What the server counts, for Prometheus."""

from __future__ import annotations

from collections.abc import Awaitable, Sized

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from kernelexec.result import Result


class Metrics:
    def __init__(self, sessions: Sized) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self._responses = Counter("kernelexec_http_responses", "HTTP responses", ["status"], registry=registry)
        self._cells = Counter("kernelexec_cells", "Cells that ran", ["language", "status"], registry=registry)
        self._pending = Gauge("kernelexec_cells_pending", "Cells that are running or waiting", registry=registry)
        buckets = (0.005, 0.02, 0.1, 0.5, 2, 10, 30, 60, 90, 600)
        self._seconds = Histogram("kernelexec_cell_seconds", "Cells' wall time", buckets=buckets, registry=registry)
        Gauge("kernelexec_sessions", "Open sessions", registry=registry).set_function(sessions.__len__)

    def count_response(self, status: int) -> None:
        self._responses.labels(status).inc()

    def count_cell(self, result: Result) -> None:
        self._cells.labels(result.language, result.status.value).inc()
        self._seconds.observe(result.duration_ms / 1000)

    async def watch(self, cell: Awaitable[Result]) -> Result:
        with self._pending.track_inprogress():
            result = await cell
        self.count_cell(result)
        return result
