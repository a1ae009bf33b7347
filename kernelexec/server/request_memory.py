"""Keeps large requests and downloads within the memory that the server has."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from starlette.exceptions import HTTPException

from kernelexec.common import headroom, heap
from kernelexec.common.sizes import MIB, size_text
from kernelexec.errors import CapacityError

ParkOne = Callable[[], Awaitable[bool]]  # Parks an idle session, and returns whether there was one.
RESERVATION_KEY = "kernelexec.reservation"  # In a request's scope.
_log = logging.getLogger(__name__)
# An eighth of the memory is kept free, up to this. In that part, the budget would stop cells that are running.
_MOST_KEPT_FREE = 768 * MIB
# A client's next request can come before the memory of its last one is free.
_PATIENCE_SECONDS, _POLL_SECONDS = 1, 0.1
# Unless it is renewed. A client that sends slowly must not keep others from memory that it has no use for yet.
_RESERVATION_SECONDS = 0.25
_SEND_BUFFER_BYTES = 4 * MIB
_TRIM_DELAY_SECONDS = 0.5


def _kept_free() -> int:
    return min(headroom.ceiling() // 8, _MOST_KEPT_FREE)


def spare_memory() -> int:
    """What the server can take on now."""
    return headroom.unclaimed() - _kept_free()


class RequestMemory:
    """What requests are still to take. They give way to the claims in `headroom`, as they can be sent again."""

    def __init__(self, park_one: ParkOne | None = None) -> None:
        self.reservations: set[Reservation] = set()
        self._park_one = park_one
        self._next_trim_at = 0.0

    def room(self) -> int:
        return max(0, spare_memory() - sum(reservation.size for reservation in self.reservations))

    async def make_room(self, needed: int) -> int:
        """Return the room that there is by then."""
        room = self.room()
        while room < needed and self._park_one and await self._park_one():
            room = self.room()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while room < needed and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            room = self.room()
        return room

    def trim_soon(self) -> None:
        now = time.monotonic()
        if now >= self._next_trim_at:
            self._next_trim_at = now + _TRIM_DELAY_SECONDS
            asyncio.get_running_loop().call_later(_TRIM_DELAY_SECONDS, heap.trim)


class Reservation:
    """One request's. It counts only once it is used, which a small request never does."""

    def __init__(self, memory: RequestMemory) -> None:
        self.is_download = False
        self._memory = memory
        self._size = 0
        self._lapses_at = 0.0

    @property
    def size(self) -> int:
        return self._size if time.monotonic() < self._lapses_at else 0

    def _set(self, size: int) -> None:
        self._size = size
        self._lapses_at = time.monotonic() + _RESERVATION_SECONDS
        self._memory.reservations.add(self)

    def release(self) -> None:
        self._size = 0

    async def for_body(self, whole_cost: int, held: int) -> None:
        """Of the `whole_cost`, the request has taken `held` already. It is refused if the rest is not there."""
        self._set(0)
        most = headroom.ceiling() - _kept_free()
        if whole_cost > most:
            raise HTTPException(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The request needs {size_text(whole_cost)} of memory, and this server has {size_text(most)} in all. "
                "Send less at once.",
            )
        needed = whole_cost - held
        room = await self._memory.make_room(needed)
        if room < needed:
            _log.info("Limit reached: a request needs %d more bytes of memory, and %d are left", needed, room)
            raise HTTPException(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"The server has no memory for this request: it needs {size_text(needed)} more, and has "
                f"{size_text(room)} left. Nothing ran. Try again later, or send less at once.",
            )
        self._set(needed)

    def for_download(self) -> None:
        """Its file has been read, and would stay until it is sent. One at a time is let through, to rescue files."""
        is_alone = not any(other.is_download for other in self._memory.reservations)
        self._set(0)
        if not is_alone and self._memory.room() < _SEND_BUFFER_BYTES:
            _log.info("Limit reached: the downloads under way leave no memory for another")
            raise CapacityError("The server has no memory for another download. Try again later.")
        self.is_download = True
        self._set(_SEND_BUFFER_BYTES)

    def close(self) -> None:
        """Once the request has been answered."""
        if self in self._memory.reservations:
            self._memory.reservations.remove(self)
            self._memory.trim_soon()
