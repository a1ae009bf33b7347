"""Where a grader's requests wait. Its clients score a refusal as a failed test, and try again only after a 504."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import time
from collections.abc import AsyncIterator

from kernelexec.common.sizes import KIB, MIB
from kernelexec.errors import CapacityError

_MOST_WAITING_BYTES = 256 * MIB
_REQUEST_BYTES = 32 * KIB  # Beside its body.
_PLACES_KEPT = 10_000
_PLACE_SECONDS = 120


class WaitingLine:
    """First come, first served. A request that has waited in vain has its old place when it is sent again."""

    def __init__(self) -> None:
        self.width = 1  # How many may run at once.
        self._running = 0
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._waiting_bytes = 0
        self._numbers = itertools.count()
        self._kept_places: dict[int, float] = {}  # By the hash of the body.

    @contextlib.asynccontextmanager
    async def turn(self, body: bytes, patience: float) -> AsyncIterator[None]:
        """Raises CapacityError if it has not come within `patience` seconds."""
        now = time.monotonic()
        place = self._kept_places.pop(hash(body), now) if self._kept_places else now
        place = place if now - place < _PLACE_SECONDS else now
        try:
            await self._wait(place, len(body) + _REQUEST_BYTES, patience)
            try:
                yield
            finally:
                self._leave()
        except CapacityError:
            self._kept_places[hash(body)] = place
            if len(self._kept_places) > _PLACES_KEPT:
                del self._kept_places[next(iter(self._kept_places))]
            raise

    async def _wait(self, place: float, size: int, patience: float) -> None:
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            raise CapacityError("Too many requests are waiting. Nothing ran.")
        called: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (place, next(self._numbers), called))
        self._call_next()
        self._waiting_bytes += size
        try:
            if not called.done():
                await asyncio.wait([called], timeout=patience)
        except asyncio.CancelledError:
            if not called.cancel():
                self._leave()
            raise
        finally:
            self._waiting_bytes -= size
        if called.cancel():
            raise CapacityError(f"The server was busy for {patience:g} seconds. Nothing ran.")

    def _leave(self) -> None:
        self._running -= 1
        self._call_next()

    def _call_next(self) -> None:
        while self._waiting and self._running < self.width:
            _, _, called = heapq.heappop(self._waiting)
            if not called.cancelled():
                self._running += 1
                called.set_result(None)
