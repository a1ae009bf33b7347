"""Keeps large requests within the memory that the server has. Each is held whole until it has been answered."""

from __future__ import annotations

import asyncio
import ctypes
import logging
import sys
import time
from http import HTTPStatus

from starlette.exceptions import HTTPException

from kernelexec.common.sizes import MIB, size_text
from kernelexec.common.telemetry import ignoring
from kernelexec.sandbox.limits import hierarchy

_log = logging.getLogger(__name__)
# An eighth of the memory is kept free, up to this. In that part, the budget would stop cells that are running.
_MOST_KEPT_FREE = 768 * MIB
# A client's next request can come before the memory of its last one is free.
_PATIENCE_SECONDS, _POLL_SECONDS = 1, 0.1
_TRIM_DELAY_SECONDS = 0.5


class RequestMemory:
    """What requests hold already is missing from the memory that is measured. Only what is to come is reserved."""

    def __init__(self) -> None:
        self.reserved = 0
        self._cgroup_limits = hierarchy.enclosing_limits()
        ceiling = min([hierarchy.physical_memory(), *self._cgroup_limits.values()])
        self._kept_free = min(ceiling // 8, _MOST_KEPT_FREE)
        self._next_trim_at = 0.0

    def room(self) -> int:
        with ignoring(OSError, _log, "measuring the memory of a machine that only passes requests on"):
            return max(0, hierarchy.memory_left(self._cgroup_limits) - self._kept_free - self.reserved)
        return sys.maxsize

    def trim_soon(self) -> None:
        now = time.monotonic()
        if now >= self._next_trim_at:
            self._next_trim_at = now + _TRIM_DELAY_SECONDS
            asyncio.get_running_loop().call_later(_TRIM_DELAY_SECONDS, _trim)


def _trim() -> None:
    """glibc would keep what has been freed, and neither requests nor sandboxes could have it."""
    with ignoring(AttributeError, _log, "trimming the heap of another C library"):
        ctypes.CDLL(None).malloc_trim(0)


class Reservation:
    """One request's."""

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory
        self._size = 0
        self._was_used = False

    def close(self) -> None:
        """Once the request has been answered."""
        self.release()
        if self._was_used:
            self._memory.trim_soon()

    def release(self) -> None:
        self._memory.reserved -= self._size
        self._size = 0

    async def change_to(self, needed: int) -> None:
        """`needed` is what the request has yet to take. It is refused if that is not there."""
        self._was_used = True
        deadline = time.monotonic() + _PATIENCE_SECONDS
        self.release()
        room = self._memory.room()
        while room < needed and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            room = self._memory.room()
        if room < needed:
            _log.info("Limit reached: a request needs %d more bytes of memory, and %d are left", needed, room)
            raise HTTPException(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"The server has no memory for this request: it needs {size_text(needed)} more, and has "
                f"{size_text(room)} left. Nothing ran. Try again later, or send less at once.",
            )
        self._size = needed
        self._memory.reserved += needed
