"""A bounded number of running cells, a bounded queue, and then a clear refusal."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator

from pydantic import ByteSize

from kernelexec.common.host_memory import enclosing_limits, physical_memory
from kernelexec.common.sizes import machine_cpus
from kernelexec.config import Settings
from kernelexec.errors import CapacityError

_log = logging.getLogger(__name__)
_MOST_CELLS_A_CPU = 4
_CPUS_A_LOOP = 4  # That the quickest calls keep busy, when one loop does nothing else.


def _default_concurrency(settings: Settings) -> int:
    """As many as could all reach their memory limit."""
    memory = min([settings.total_memory or physical_memory(), *enclosing_limits().values()])
    return max(1, min(_MOST_CELLS_A_CPU * machine_cpus(), memory // settings.memory))


def most_workers(settings: Settings, cpus: int | None = None) -> int:
    if settings.workers is not None:
        return settings.workers
    loops = (cpus or machine_cpus()) // _CPUS_A_LOOP
    return loops if loops > 1 else 0


def share_of(settings: Settings, parts: int) -> Settings:
    """For one of several backends that divide a machine's limits between them."""
    whole = {name: getattr(settings, name) for name in ("queue_size", "max_sessions")}
    whole["concurrency"] = settings.concurrency or _default_concurrency(settings)
    shares: dict[str, int] = {name: math.ceil(value / parts) for name, value in whole.items()}
    if settings.total_memory:
        shares["total_memory"] = ByteSize(settings.total_memory // parts)
    if settings.workers is not None:  # They are the backends themselves.
        shares["workers"] = 0
    return settings.model_copy(update=shares)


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
