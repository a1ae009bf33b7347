"""What an `AsyncSession` stands for: a session that is opened, resumed or found on first use."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from kernelexec.api.keeping.base import Keeper, RecordedSession
from kernelexec.backends.protocol import Offer, SandboxRequest
from kernelexec.common.telemetry import span
from kernelexec.errors import ClosedError
from kernelexec.export.entries import Entry, Note
from kernelexec.result import Lost

_T = TypeVar("_T")
Begin = Callable[[Keeper, SandboxRequest], Awaitable[RecordedSession]]


class LazySession:
    """Its methods run on the core loop."""

    def __init__(self, keeper: Keeper, request: SandboxRequest, begin: Begin | None, *, exists: bool = False) -> None:
        """Without `begin` it starts empty. If it `exists` already, `begin` only finds it."""
        self.session: RecordedSession | None = None
        self._keeper = keeper
        self._request = request
        self._begin = begin
        self._exists = exists
        self._early_notes: list[str] = []
        self._opening = asyncio.Lock()
        self._is_closed = False

    @property
    def request(self) -> SandboxRequest:
        return self.session.request if self.session else self._request

    def beside(self, session: RecordedSession) -> LazySession:
        """For another of the keeper's sessions, which is open."""
        lazy = LazySession(self._keeper, session.request, None)
        lazy.session = session
        return lazy

    async def opened(self) -> RecordedSession:
        async with self._opening:
            if self._is_closed:
                raise ClosedError("The session is closed.")
            if not self.session:
                self.session = await self._open()
                self._request = self.session.request  # Which has let go of the files' bytes.
            while self._early_notes:
                await self.session.note(self._early_notes.pop(0))
            return self.session

    async def _open(self) -> RecordedSession:
        if self._begin and self._exists:
            return await self._begin(self._keeper, self._request)
        with span("session.open"):
            return await (self._begin(self._keeper, self._request) if self._begin else self._keeper.open(self._request))

    async def use(self, work: Callable[[RecordedSession], Awaitable[_T]]) -> _T:
        return await work(await self.opened())

    async def _if_open(self) -> RecordedSession | None:
        """One that is being opened is waited for, and one that exists is found."""
        if self._exists and not self.session and not self._is_closed:
            return await self.opened()
        async with self._opening:
            return self.session

    async def offer(self) -> Offer:
        session = self.session
        if self._exists and not session:
            with contextlib.suppress(ClosedError):  # A tool can be made for it, and will then tell the model.
                session = await self._if_open()
        return await (session.offer() if session else self._keeper.offer(self._request))

    async def note(self, markdown: str) -> None:
        self._keeper.notes_under_way.adopt_current()
        session = await self._if_open()
        if session:
            await session.note(markdown)
        else:
            self._early_notes.append(markdown)

    async def entries(self) -> list[Entry]:
        has_past = self._begin is not None and not self._is_closed
        session = await (self.opened() if has_past else self._if_open())
        return [*(await session.entries() if session else ()), *map(Note, self._early_notes)]

    async def lost(self) -> list[Lost]:
        session = self.session or (await self.opened() if self._begin else None)
        return await session.lost() if session else []

    async def let_go(self) -> None:
        if self.session:
            await self.session.let_go()

    async def close(self) -> None:
        try:
            session = await self._if_open()
        except ClosedError:  # It had gone already.
            session = None
        self._is_closed = True
        if session:
            await session.close()
