"""Sessions that clients refer to by an id that cannot be guessed, and that expire when idle."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import ClosedError
from ..session import AsyncSession

IDLE_SECONDS = 1800.0
_ENDED_KEPT = 100_000


class UnknownSessionError(ClosedError):
    pass


@dataclass
class _Entry:
    session: AsyncSession
    timer: asyncio.TimerHandle | None = None
    users: int = 0


class Handles:
    def __init__(self, idle_seconds: float = IDLE_SECONDS) -> None:
        self.idle_seconds = idle_seconds
        self._open: dict[str, _Entry] = {}
        self._ended: dict[str, str] = {}  # Why, for whoever asks later.
        self._closing: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._open)

    async def add(self, session: AsyncSession) -> str:
        await session.open()
        handle = secrets.token_hex(24)
        self._open[handle] = _Entry(session)
        with self.use(handle):
            return handle

    @contextlib.contextmanager
    def use(self, handle: str) -> Iterator[AsyncSession]:
        """A session does not expire while it is in use."""
        if not (entry := self._open.get(handle)):
            if reason := self._ended.get(handle):
                raise ClosedError(f"The session {reason}. Its variables and files are gone: start a new one.")
            raise UnknownSessionError("There is no such session. Start a new one.")
        if entry.timer:
            entry.timer.cancel()
        entry.users += 1
        try:
            yield entry.session
        finally:
            entry.users -= 1
            if not entry.users and handle in self._open:
                reason = f"expired after {self.idle_seconds:g} idle seconds"
                entry.timer = asyncio.get_running_loop().call_later(
                    self.idle_seconds, self._end, handle, reason
                )

    def _end(self, handle: str, reason: str) -> asyncio.Task[None]:
        self._ended[handle] = reason
        if len(self._ended) > _ENDED_KEPT:
            del self._ended[next(iter(self._ended))]
        self._closing.add(task := asyncio.create_task(self._open.pop(handle).session.close()))
        task.add_done_callback(self._closing.discard)
        return task

    async def close(self, handle: str) -> None:
        with self.use(handle):
            await self._end(handle, "was closed")
