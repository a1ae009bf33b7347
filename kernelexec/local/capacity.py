"""A bounded number of running cells, a bounded queue, and then a clear refusal."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from ..config import Settings, machine_cpus
from ..errors import CapacityError


def concurrency(settings: Settings) -> int:
    """By default, as many as could all reach their memory limit, and at most four for each CPU."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # In a container.
        with contextlib.suppress(OSError, ValueError), open(f"/sys/fs/cgroup/{name}") as file:
            memory = min(memory, int(file.read()))
    return settings.concurrency or max(1, min(4 * machine_cpus(), memory // settings.memory))


class Capacity:
    def __init__(self, settings: Settings) -> None:
        self.size, self._queue_size = concurrency(settings), settings.queue_size
        self._slots = asyncio.Semaphore(self.size)
        self._admitted = 0

    @contextlib.asynccontextmanager
    async def turn(self, order: asyncio.Lock | None = None) -> AsyncIterator[None]:
        """A cell that waits for `order`, its session's lock, is in the queue and holds no slot."""
        if self._admitted >= self.size + self._queue_size:
            raise CapacityError(
                f"The pool is full: {self.size} cells may run and {self._queue_size} may wait. "
                "Try again soon, or raise concurrency or queue_size."
            )
        self._admitted += 1
        try:
            async with order or contextlib.nullcontext(), self._slots:
                yield
        finally:
            self._admitted -= 1
