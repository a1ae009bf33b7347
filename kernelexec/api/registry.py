"""Sessions that clients refer to by an id that cannot be guessed, and that expire when idle."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from kernelexec.api.session import AsyncSession
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.telemetry import id_of_secret
from kernelexec.errors import ClosedError

IDLE_SECONDS = 1800.0
_ENDED_KEPT = 100_000
_log = logging.getLogger(__name__)


class UnknownSessionError(ClosedError):
    pass


@dataclass
class _Entry:
    session: AsyncSession
    expiry: asyncio.TimerHandle | None = None
    users: int = 0


class SessionRegistry:
    def __init__(self, idle_seconds: float = IDLE_SECONDS) -> None:
        self.idle_seconds = idle_seconds
        self._open: dict[str, _Entry] = {}
        self._reasons_ended: dict[str, str] = {}  # For whoever asks later.
        self._closing = BackgroundTasks()

    def __len__(self) -> int:
        return len(self._open)

    async def add(self, session: AsyncSession) -> str:
        """Open the session, and return its id."""
        await session.open()
        session_id = secrets.token_hex(24)
        self._open[session_id] = _Entry(session)
        self._expire_later(session_id)
        _log.info("Session %s was opened", id_of_secret(session_id))
        return session_id

    @contextlib.contextmanager
    def use(self, session_id: str) -> Iterator[AsyncSession]:
        """A session does not expire while it is in use."""
        entry = self._entry(session_id)
        if entry.expiry:
            entry.expiry.cancel()
        entry.users += 1
        try:
            yield entry.session
        finally:
            entry.users -= 1
            if not entry.users and session_id in self._open:
                self._expire_later(session_id)

    async def close(self, session_id: str) -> None:
        with self.use(session_id):
            await self._end(session_id, "was closed")

    def _entry(self, session_id: str) -> _Entry:
        if session_id in self._open:
            return self._open[session_id]
        if session_id in self._reasons_ended:
            reason = self._reasons_ended[session_id]
            raise ClosedError(f"The session {reason}. Its variables and files are gone: start a new one.")
        raise UnknownSessionError("There is no such session. Start a new one.")

    def _expire_later(self, session_id: str) -> None:
        reason = f"expired after {self.idle_seconds:g} idle seconds"
        loop = asyncio.get_running_loop()
        self._open[session_id].expiry = loop.call_later(self.idle_seconds, self._end, session_id, reason)

    def _end(self, session_id: str, reason: str) -> asyncio.Task[None]:
        _log.info("Session %s %s", id_of_secret(session_id), reason)
        self._reasons_ended[session_id] = reason
        if len(self._reasons_ended) > _ENDED_KEPT:
            del self._reasons_ended[next(iter(self._reasons_ended))]
        return self._closing.start(self._open.pop(session_id).session.close())
