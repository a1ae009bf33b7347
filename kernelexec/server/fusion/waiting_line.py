"""Where a grader's requests wait. Its clients score a refusal as a failed test, and try again only after a 504."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import heapq
import itertools
import threading
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from kernelexec.common.sizes import KIB, MIB
from kernelexec.common.threads import call_on
from kernelexec.errors import CapacityError

_MOST_WAITING_BYTES = 256 * MIB
_REQUEST_BYTES = 32 * KIB  # Beside its body.
_PLACES_KEPT = 10_000
_PLACE_SECONDS = 120


class Ticket(NamedTuple):
    """What the line knows of a request."""

    digest: bytes
    size: int
    patience: float  # Seconds that it may wait.
    longest_answer: float | None

    @classmethod
    def of(cls, body: bytes, patience: float, longest_answer: float | None = None) -> Self:
        return cls(hashlib.sha256(body).digest(), len(body) + _REQUEST_BYTES, patience, longest_answer)


@dataclass
class _Waiter:
    woken: asyncio.Future[None] = field(default_factory=asyncio.Future)
    has_turn: bool = False
    has_left: bool = False


class WaitingLine:
    """First come, first served. A request that has waited in vain has its old place when it is sent again.

    The server's own requests and those of its fronts wait on different loops.
    """

    def __init__(self) -> None:
        self.width = 1  # How many may run at once.
        self._lock = threading.Lock()
        self._running = 0
        self._waiting: list[tuple[float, int, _Waiter]] = []
        self._waiting_bytes = 0
        self._numbers = itertools.count()
        self._kept_places: dict[bytes, float] = {}  # By the digest.

    @contextlib.asynccontextmanager
    async def turn(self, ticket: Ticket) -> AsyncIterator[None]:
        """Raises CapacityError if it has not come in time."""
        now = time.monotonic()
        with self._lock:
            place = self._kept_places.pop(ticket.digest, now)
        place = place if now - place < _PLACE_SECONDS else now
        waiter = _Waiter()
        try:
            await self._wait(waiter, place, ticket)
            yield
        except CapacityError:
            self._keep_place(ticket, place)
            raise
        finally:
            self._leave(waiter)

    def _keep_place(self, ticket: Ticket, place: float) -> None:
        with self._lock:
            self._kept_places[ticket.digest] = place
            if len(self._kept_places) > _PLACES_KEPT:
                del self._kept_places[next(iter(self._kept_places))]

    async def _wait(self, waiter: _Waiter, place: float, ticket: Ticket) -> None:
        with self._lock:
            if self._waiting_bytes > _MOST_WAITING_BYTES:
                raise CapacityError("Too many requests are waiting. Nothing ran.")
            heapq.heappush(self._waiting, (place, next(self._numbers), waiter))
            self._waiting_bytes += ticket.size
            self._call_next(awake=waiter)
        try:
            if not waiter.has_turn:
                await asyncio.wait([waiter.woken], timeout=ticket.patience)
        finally:
            with self._lock:
                self._waiting_bytes -= ticket.size
        if not waiter.has_turn:
            raise CapacityError(f"The server was busy for {ticket.patience:g} seconds. Nothing ran.")

    def _leave(self, waiter: _Waiter) -> None:
        with self._lock:
            waiter.has_left = True
            self._running -= waiter.has_turn
            self._call_next()

    def _call_next(self, awake: _Waiter | None = None) -> None:
        while self._waiting and self._running < self.width:
            _, _, waiter = heapq.heappop(self._waiting)
            if waiter.has_left:
                continue
            self._running += 1
            waiter.has_turn = True
            if waiter is not awake:
                call_on(waiter.woken.get_loop(), waiter.woken.set_result, None)
