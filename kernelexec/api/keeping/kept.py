"""A session that this process keeps. It is awake here, or else parked or awake in another process, until it ends."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

from kernelexec.api.history import History
from kernelexec.api.keeping import parking
from kernelexec.api.keeping.base import RecordedSession
from kernelexec.api.keeping.idling import IdleClock
from kernelexec.api.keeping.roster import Roster, ended
from kernelexec.api.keeping.store import Place, Record
from kernelexec.backends.protocol import BackendSession, SandboxRequest
from kernelexec.common import heap
from kernelexec.common.tasks import seen_out
from kernelexec.common.telemetry import id_of_secret, ignoring, span
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import ClosedError, KernelExecError
from kernelexec.export.entries import CellRecord, Entry, Note
from kernelexec.export.redaction import SHORTEST_IN_CODE, Redactor
from kernelexec.result import Lost
from kernelexec.snapshots.file import Writer, failing_as

_log = logging.getLogger(__name__)
_HANDOVER_MARGIN_SECONDS = 60  # On top of the longest cell that the other process could be running.
_INTERRUPT_POLL_SECONDS = 0.05
_ABOUT_A_COMMAND = ("read_command", "write_to_command", "signal_command", "drop_command")


class KeptSession(RecordedSession):
    _keeper: Roster

    def __init__(self, roster: Roster, session_id: str, request: SandboxRequest) -> None:
        super().__init__(roster, session_id, request)
        self.clock = IdleClock(roster)
        self._live: BackendSession | None = None
        self._place = roster.store.place(session_id) if roster.store else None
        self._lock = asyncio.Lock()  # Held while it wakes, parks or ends.
        self._is_saved = False  # Its snapshot has all that it has done.
        self._was_cut_off = False  # Its last result may never have been read.
        self._has_new_variables = False  # Since it was revived.
        self._lost: list[Lost] = []
        self._ending: str | None = None  # Completes "The session ...".
        self._unread_notebook: parking.SavedNotebook | None = None  # Of one that was closed while it was parked.

    async def begin(self, live: BackendSession, entries: Sequence[Entry]) -> None:
        """For a new session."""
        self._take(live, entries)
        async with self._using(changes=False), self._lock:
            if self._place:
                with ignoring(OSError, _log, "making a session's place, which is tried again as it is parked"):
                    await in_thread(self._place.create, self._record())
        self._tell("was opened")

    def _take(self, live: BackendSession, entries: Sequence[Entry]) -> None:
        self._live = live
        self._has_new_variables = False
        self._lost = list(live.lost)
        self.history = History([*entries, *self.history.entries()])
        self.uploaded = dict.fromkeys(file.name for file in self.history.inputs)
        self._keeper.note_awake(self)

    @property
    def _settings(self) -> Settings:
        return self._keeper.settings.replace(self.request.changes)

    def _record(self) -> Record:
        return parking.record_of(self._keeper.settings, self.request, list(self.uploaded))

    def _tell(self, event: str, level: int = logging.INFO) -> None:
        _log.log(level, "Session %s %s", id_of_secret(self.id), event)

    def give(self, request: SandboxRequest) -> None:
        """The variables and tools of someone who has attached. They hold from the next revival."""
        variables = {**self.request.changes.get("env", {}), **request.changes.get("env", {})}
        self._has_new_variables |= variables != self.request.changes.get("env", {})
        changes = {**self.request.changes, "env": variables} if variables else self.request.changes
        self.request = replace(self.request, changes=changes, toolbox=request.toolbox or self.request.toolbox)

    @contextlib.asynccontextmanager
    async def _using(self, *, changes: bool) -> AsyncIterator[BackendSession]:
        self._keeper.check_open()
        self.clock.begin_use()
        try:
            async with self._lock:
                live = await self._awake()
                if changes and self._is_saved:
                    await self._mark_changed()
            yield live
        except ClosedError as error:
            if self._live is None or self._live.is_alive:
                raise
            can_come_back = await self._has_snapshot()
            advice = "Its next use brings it back from its last snapshot." if can_come_back else "Start a new session."
            raise ClosedError(f"{error} {advice}") from None
        finally:
            self.clock.end_use()
            self.watch_idleness()

    async def _has_snapshot(self) -> bool:
        return self._place is not None and await in_thread(self._place.snapshot) is not None

    async def _mark_changed(self) -> None:
        assert self._place
        self._is_saved = False
        with failing_as("use state_dir"), contextlib.suppress(FileNotFoundError):  # The next parking makes it anew.
            await in_thread(self._place.mark_changed)

    async def _awake(self) -> BackendSession:
        if self._ending:
            raise ended(self._ending)
        if self._live and not self._live.is_alive and await self._has_snapshot():
            await self._free_sandbox()
        # Someone who lacked them has only looked at it, so it can still be revived with them.
        if self._live and self._has_new_variables and self._is_saved and self.clock.users == 1:
            await self._free_sandbox()
        if self._live is None:
            # If the caller gives up, the next one finds it awake.
            reviving = asyncio.ensure_future(self._revive())
            try:
                await asyncio.shield(reviving)
            except asyncio.CancelledError:
                await asyncio.gather(reviving, return_exceptions=True)
                raise
        assert self._live
        return self._live

    async def _revive(self) -> None:
        assert self._place
        with self._keeper.room_for(1), span("session.revive"):
            try:
                await self._claim()
                async with self._keeper.turn():
                    live, entries = await parking.revive(
                        self._place, self._keeper.backend, self.request, self._keeper.policy
                    )
                self._is_saved = self._place.is_current()
            except BaseException:
                self._place.unlock()
                raise
            self._take(live, entries)
        self._tell("was revived" if self._is_saved else "was revived from an earlier snapshot, after a hard stop")

    async def _claim(self) -> None:
        assert self._place
        await parking.claim(self._place, self._keeper.settings.max_timeout + _HANDOVER_MARGIN_SECONDS)

    async def _free_sandbox(self) -> None:
        assert self._live
        live, self._live = self._live, None
        was_large = self.history.is_large
        self.history = History()
        self._keeper.note_parked(self)
        await live.close(is_saved=True)
        if was_large:
            await in_thread(heap.trim)

    @contextlib.asynccontextmanager
    async def _claimed_while_parked(self) -> AsyncIterator[Place]:
        assert self._place
        await self._claim()
        try:
            yield self._place
        finally:
            self._place.unlock()

    async def grant(self, wish: str) -> None:
        """Another process's."""
        if wish == "interrupt":
            await self.forward("interrupt")
        elif not self.clock.is_wanted:
            self.clock.is_wanted = True
            self.watch_idleness()

    def watch_idleness(self) -> None:
        self.clock.stop()
        if self._live:
            self.clock.start(self._on_idle)

    def _on_idle(self) -> None:
        settings = self._keeper.settings
        if self.clock.users:
            return
        if not self._place:
            self._keeper.tasks.start(self._end(f"expired after {settings.idle_seconds:g} idle seconds"))
        elif self.clock.failures and time.time() - self.clock.last_used > settings.keep_for:
            self._keeper.tasks.start(self._end(f"expired after {settings.keep_for:g} idle seconds"))
        else:
            self._keeper.tasks.start(self._park_if_idle())

    async def _park_if_idle(self) -> None:
        last_used = self.clock.last_used
        async with self._keeper.parking_slots:
            await self._park_unless_used_since(last_used)

    async def _park_unless_used_since(self, last_used: float) -> None:
        async with self._lock:
            if self._live is None or self.clock.users or self.clock.last_used != last_used:
                return
            try:
                await self._park()
            except KernelExecError as error:
                self.clock.failures += 1
                fate = "is lost, as it" if self._keeper.is_closed else "stays awake, as it"
                self._tell(f"{fate} could not be parked: {parking.cause_of(error)}", logging.WARNING)
                self.watch_idleness()

    async def _park(self) -> None:
        assert self._live and self._place and self._keeper.store
        if self._live.is_alive and not self._is_saved:
            settings = self._settings
            # Where the session would be lost or stuck otherwise, the limits give way to what a sandbox can hold.
            is_forced = self.clock.is_wanted or self._keeper.is_stopping
            limit = max(settings.max_snapshot_bytes, 2 * (settings.memory + settings.disk) if is_forced else 0)
            with span("session.park"):
                store = self._keeper.store
                await parking.store_snapshot(
                    store, self._place, self._record(), self._save, limit, within_quota=not is_forced
                )
            self._is_saved = True
            if self.clock.users:  # It is needed again, and still has what a snapshot cannot hold.
                await self._mark_changed()
                return
        await self._free_sandbox()
        with ignoring(OSError, _log, "noting a session's last use"):
            await in_thread(self._place.set_last_use, self.clock.last_used)
        self._place.unlock()
        self.clock.is_wanted = self.clock.was_dropped = False
        self._tell("was parked")

    async def park_now(self) -> None:
        """As soon as it is not in use. Raises why it cannot be."""
        while True:
            async with self._lock:
                if self._ending:
                    raise ended(self._ending)
                if self._live and not self.clock.users:
                    await self._park()
                if self._live is None:
                    return
            await asyncio.sleep(_INTERRUPT_POLL_SECONDS)

    async def make_way(self) -> bool:
        """For other work's memory. Return whether it has been parked."""
        if self.clock.users or self.clock.failures or self._lock.locked() or self._live is None:
            return False
        # It must not wait for the lock, whose holder may be waiting for memory.
        await seen_out(self._park_unless_busy())
        return self._live is None

    async def _park_unless_busy(self) -> None:
        if not (self.clock.users or self._lock.locked()):
            await self._park_unless_used_since(self.clock.last_used)

    async def park_for_good(self) -> None:
        """As the interpreter closes."""
        self._was_cut_off = self.clock.users > 0
        while self.clock.users:
            with ignoring(KernelExecError, _log, "interrupting a session that is to be parked"):
                await self.forward("interrupt")
            await asyncio.sleep(_INTERRUPT_POLL_SECONDS)
        await self._park_if_idle()
        self.clock.stop()
        if self._place:
            self._place.unlock()

    async def forward(self, method: str, **arguments: Any) -> Any:
        if method == "interrupt" and not self._ending:  # It must neither wait for the lock nor wake the session.
            return await self._interrupt()
        if method in _ABOUT_A_COMMAND and self._live is None:  # To wake it would not bring that back.
            raise ClosedError("The command ended as its session was parked or closed.")
        return await super().forward(method, **arguments)

    async def _interrupt(self) -> None:
        if self._live:
            await self._live.interrupt()
        elif self._keeper.store and not self._keeper.is_closed:
            place = self._keeper.store.place(self.id)  # Its own, whose lock may be held by a revival.
            await in_thread(parking.interrupt_elsewhere, place)

    async def note(self, markdown: str) -> None:
        async with self._lock:
            with ignoring((KernelExecError, OSError), _log, "storing a note, which is held in memory instead"):
                if self._live is None and not self._ending:
                    redactor = Redactor(self._settings.env, SHORTEST_IN_CODE)
                    async with self._claimed_while_parked() as place:
                        await in_thread(place.add_note, redactor.value(markdown))
                    return
                if self._is_saved:
                    await self._mark_changed()
            self.history.add(Note(markdown))

    async def entries(self) -> list[Entry]:
        async with self._lock:
            await self._read_notebook()
            if self._live or self._ending:
                return self.history.entries()
            async with self._claimed_while_parked() as place:
                return [*await in_thread(parking.saved_entries, place), *self.history.entries()]

    async def lost(self) -> list[Lost]:
        if not (self._ending or self._keeper.is_closed):
            async with self._using(changes=False):
                pass
        return list(self._lost)

    async def save(self, file: BinaryIO) -> list[Lost]:
        async def work() -> list[Lost]:
            async with self._using(changes=False), self._keeper.turn(self._order):
                return await self._save(file, self._settings.max_snapshot_bytes)

        return await seen_out(work())

    async def _save(self, file: BinaryIO, limit: int) -> list[Lost]:
        assert self._live
        writer = Writer(file, limit)
        manifest = await self._live.save(writer)
        entries = self.history.entries()
        if self._was_cut_off and entries and isinstance(entries[-1], CellRecord) and entries[-1].state_lost:
            gone = Lost(None, "every variable", "the last cell did not stop as the interpreter closed, and was killed")
            manifest = parking.with_lost(manifest, [gone])
        await in_thread(writer.finish, manifest, entries, self._settings.env)
        return manifest.lost

    async def fork(self, count: int) -> Sequence[RecordedSession]:
        async def work() -> list[KeptSession]:
            async with self._using(changes=False) as live, self._keeper.turn(self._order):
                with self._keeper.room_for(count, is_new=True), span("session.fork", count=count):
                    branches = await live.fork(count)
                entries = self.history.entries()
                return await asyncio.gather(*(start(self._keeper, self.request, one, entries) for one in branches))

        return await seen_out(work(), undo=lambda branches: asyncio.gather(*(branch.close() for branch in branches)))

    async def let_go(self) -> None:
        if self.is_named:
            return
        if self._place:  # It can still be listed.
            self.clock.was_dropped = True
            self.watch_idleness()
        else:
            await self.close()

    async def close(self) -> None:
        await seen_out(self._end("was closed"))

    async def _end(self, how: str) -> None:
        async with self._lock:
            if self._ending:
                return
            if self._live is None:
                await self._take_back_history()
            self._ending = how
            self.history.trim_heap_when_dropped()
            live, self._live = self._live, None
            self.watch_idleness()
            self._keeper.note_ended(self, how)
            self._tell(how)
            if self._place:
                with ignoring(OSError, _log, "removing a session's place"):
                    await in_thread(self._place.remove)
        if live:
            await live.close()

    async def _take_back_history(self) -> None:
        """A parked session's notebook can still be saved after it is closed."""
        if self._place:
            with ignoring(ClosedError, _log, "closing a session that has gone"):
                await self._claim()
            with ignoring(KernelExecError, _log, "reading the notebook of a session that is being closed"):
                self._unread_notebook = await in_thread(parking.SavedNotebook, self._place)
                await self._read_notebook()

    async def _read_notebook(self) -> None:
        """If this fails as the session is closed, such as for lack of memory, it is tried again on demand."""
        if self._unread_notebook:
            saved = await in_thread(self._unread_notebook.entries)
            self.history = History([*saved, *self.history.entries()])
            self._unread_notebook.close()
            self._unread_notebook = None


async def start(roster: Roster, request: SandboxRequest, live: BackendSession, entries: Sequence[Entry]) -> KeptSession:
    session = KeptSession(roster, roster.new_id(), request)
    try:
        await session.begin(live, entries)
    except BaseException:
        await session.close()
        raise
    return session
