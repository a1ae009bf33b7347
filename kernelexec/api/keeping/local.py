"""Keeps sessions in this process, for a backend on this machine or on Ray. With a `state_dir`, it parks them."""

from __future__ import annotations

import asyncio
import atexit
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO

from kernelexec.api.inputs import while_describing
from kernelexec.api.keeping.base import Policy, RecordedSession, SessionInfo
from kernelexec.api.keeping.roster import Roster, ended
from kernelexec.api.portal import CoreTask
from kernelexec.backends.protocol import Offer, SandboxRequest, SessionBackend
from kernelexec.common.tasks import detached_task
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import background_loop, call_on, in_thread
from kernelexec.errors import UnknownSessionError

if TYPE_CHECKING:
    from kernelexec.api.keeping.kept import KeptSession

_log = logging.getLogger(__name__)
_REQUEST_POLL_SECONDS = 0.1
_LONGEST_SWEEP_SECONDS = 600


class LocalKeeper(Roster):
    """Its methods import what sessions need as they are used, as that would slow a program that only makes calls."""

    awake: dict[str, KeptSession]

    def __init__(
        self, backend: SessionBackend, own_settings: dict[str, Any] | None = None, policy: Policy | None = None
    ) -> None:
        super().__init__(backend, own_settings or {}, policy)
        self._owns_backend = own_settings is None
        self._shares: list[LocalKeeper] = []
        self._is_counted = asyncio.Event()  # The store has been swept once.
        self._chores: list[asyncio.Task[None]] = []
        self._closing: asyncio.Task[None] | None = None
        self._pid = os.getpid()
        if self.store:
            call_on(background_loop(), self._start_chores)
            backend.add_parker(self._park_longest_idle)
            atexit.register(self._close_at_exit)

    def share(self, own_settings: dict[str, Any], policy: Policy) -> LocalKeeper:
        self._shares.append(LocalKeeper(self.backend, own_settings, policy))
        return self._shares[-1]

    async def offer(self, request: SandboxRequest) -> Offer:
        offer = await self.backend.offer(request)
        return replace(offer, settings=offer.settings.model_copy(update=self._own_settings))

    async def open(self, request: SandboxRequest) -> RecordedSession:
        from kernelexec.api.keeping.kept import start

        await self._wait_until_counted()
        with self.room_for(1, is_new=True):
            live, inputs = await while_describing(self.backend.open(request), request.files)
        return await start(self, request, live, inputs)

    async def resume(self, snapshot: BinaryIO, request: SandboxRequest) -> RecordedSession:
        from kernelexec.api.keeping.kept import start
        from kernelexec.snapshots.file import read

        await self._wait_until_counted()
        with self.room_for(1, is_new=True):
            async with self.turn():
                contents = await in_thread(read, snapshot, self.settings.replace(request.changes).max_snapshot_bytes)
                for asked in contents.manifest.installs:
                    if self.policy:
                        self.policy.check_packages(asked.packages, asked.r_packages)
                resuming = self.backend.resume(request, snapshot, contents.manifest)
                live, inputs = await while_describing(resuming, request.files)
        return await start(self, request, live, [*contents.entries, *inputs])

    async def attach(self, session_id: str, request: SandboxRequest) -> RecordedSession:
        self.check_open()
        if session_id in self._endings:
            raise ended(self._endings[session_id])
        session = self.awake.get(session_id) or await self._find_parked(session_id)
        session.give(request)
        if session_id not in self.awake:
            self.note_parked(session)
        session.is_named = True
        return session

    async def _find_parked(self, session_id: str) -> KeptSession:
        from kernelexec.api.keeping import parking
        from kernelexec.api.keeping.kept import KeptSession

        place = self.store.place(session_id) if self.store else None
        if place is None:
            raise UnknownSessionError
        record = await in_thread(parking.find_record, place)
        session: KeptSession | None = self._known.get(session_id)
        if session is None:
            changes = self.policy.for_revival(record.settings) if self.policy else record.settings
            session = self._known[session_id] = KeptSession(self, session_id, SandboxRequest(changes))
            session.uploaded = dict.fromkeys(record.uploaded)
        return session

    async def sessions(self) -> list[SessionInfo]:
        found = {info.id: info for info in await in_thread(self.store.listing)} if self.store else {}
        for session in self.awake.values():
            size = found[session.id].size if session.id in found else 0
            found[session.id] = SessionInfo(session.id, False, session.clock.last_used, size)
            session.is_named = True
        return sorted(found.values(), key=lambda info: -info.last_used)

    async def _park_longest_idle(self) -> bool:
        for session in sorted(self.awake.values(), key=lambda session: session.clock.last_used):
            if await session.make_way():
                return True
        return False

    def _start_chores(self) -> None:
        self._chores = [detached_task(self._sweep()), detached_task(self._answer_other_processes())]

    async def _wait_until_counted(self) -> None:
        if self.store:
            await self._is_counted.wait()

    async def _sweep(self) -> None:
        assert self.store
        while True:
            held = set(self._held)
            last_uses = {session.id: session.clock.last_used for session in self.awake.values()}
            with ignoring(OSError, _log, "sweeping state_dir"):
                for session_id in held - await in_thread(self.store.sweep, last_uses):
                    self._held.pop(session_id, None)
            self._is_counted.set()
            await asyncio.sleep(min(self.settings.keep_for / 2, _LONGEST_SWEEP_SECONDS))

    async def _answer_other_processes(self) -> None:
        assert self.store
        while True:
            await asyncio.sleep(_REQUEST_POLL_SECONDS)
            with ignoring(OSError, _log, "looking for sessions that other processes want"):
                wishes = await in_thread(self.store.take_wishes, set(self.awake)) if self.awake else []
                for session_id, wish in wishes:
                    if session_id in self.awake:
                        self.tasks.start(self.awake[session_id].grant(wish))

    async def begin_to_stop(self) -> None:
        for keeper in (self, *self._shares):
            keeper.is_stopping = True
            for session in keeper.awake.values():
                session.watch_idleness()

    async def close(self) -> None:
        self._closing = self._closing or detached_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        await self.notes_under_way.wait()
        self.is_stopping = self.is_closed = True
        # With those that are just being revived.
        parkings = [session.park_for_good() for session in self._known.values()] if self.store else []
        await asyncio.gather(*parkings, *(share.close() for share in self._shares))
        await self.tasks.wait()
        for chore in self._chores:
            chore.cancel()
        self._is_counted.set()
        atexit.unregister(self._close_at_exit)
        if self._owns_backend:
            await self.backend.close()

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            CoreTask(self.close()).future.result()
