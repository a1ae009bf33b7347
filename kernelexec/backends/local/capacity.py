"""A bounded number of running cells, a bounded queue, and then a clear refusal."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path

from kernelexec.common.sizes import machine_cpus
from kernelexec.config import Settings
from kernelexec.errors import CapacityError

_log = logging.getLogger(__name__)
_MOST_CELLS_A_CPU = 4
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def _machine_memory() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if os.access(path, os.R_OK)]
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def _default_concurrency(settings: Settings) -> int:
    """As many as could all reach their memory limit."""
    return max(1, min(_MOST_CELLS_A_CPU * machine_cpus(), _machine_memory() // settings.memory))


class Capacity:
    def __init__(self, settings: Settings) -> None:
        self.size = settings.concurrency or _default_concurrency(settings)
        self._queue_size = settings.queue_size
        self._slots = asyncio.Semaphore(self.size)
        self._admitted = 0

    @contextlib.asynccontextmanager
    async def turn(self, session_lock: asyncio.Lock | None = None) -> AsyncIterator[None]:
        """A cell that waits for its session's lock is in the queue, and holds no slot."""
        if self._admitted >= self.size + self._queue_size:
            _log.info("Limit reached: the pool is full, with %d cells admitted", self._admitted)
            raise CapacityError(
                f"The pool is full: {self.size} cells may run and {self._queue_size} may wait. "
                "Try again soon, or raise concurrency or queue_size."
            )
        self._admitted += 1
        try:
            async with session_lock or contextlib.nullcontext(), self._slots:
                yield
        finally:
            self._admitted -= 1
