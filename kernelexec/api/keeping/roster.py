"""Which sessions a keeper has, and the limits that they share."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import weakref
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from kernelexec.api.keeping.base import Keeper, Policy, RecordedSession
from kernelexec.backends.local.capacity import Capacity
from kernelexec.backends.protocol import SessionBackend
from kernelexec.common.sizes import machine_cpus, size_text
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.config import Settings
from kernelexec.errors import CapacityError, ClosedError

if TYPE_CHECKING:
    from kernelexec.api.keeping.store import Store

_log = logging.getLogger(__name__)
_ENDINGS_KEPT = 100_000


def ended(how: str) -> ClosedError:
    return ClosedError(f"The session {how}. Its variables and files are gone: start a new one.")


class Roster(Keeper):
    backend: SessionBackend

    def __init__(self, backend: SessionBackend, own_settings: dict[str, Any], policy: Policy | None) -> None:
        """`own_settings` differ from the backend's. Its limits still hold for all its keepers together."""
        super().__init__(backend)
        self.policy = policy
        self.settings: Settings = backend.settings.model_copy(update=own_settings)
        self.store: Store | None = None
        if self.settings.state_dir:
            from kernelexec.api.keeping import store  # It cannot be imported on Windows.

            self.store = store.Store(self.settings.state_dir, self.settings.keep_for, self.settings.max_parked_bytes)
        self.awake: dict[str, Any] = {}
        self.tasks = BackgroundTasks()
        self.parking_slots = asyncio.Semaphore(2 * machine_cpus())
        self.is_stopping = False  # Each session is parked as soon as it is not in use.
        self._own_settings = own_settings
        self._capacity = Capacity(self.settings) if own_settings.keys() & {"concurrency", "queue_size"} else None
        self._opening_count = 0
        self._known: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        # A parked session takes no memory, unless it has variables or tools, which cannot be stored.
        self._held: dict[str, RecordedSession] = {}
        self._endings: dict[str, str] = {}  # For whoever asks later.

    def turn(self, session_order: asyncio.Lock | None = None) -> AbstractAsyncContextManager[None]:
        return self._capacity.turn(session_order) if self._capacity else super().turn()

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError("The interpreter is closed.")

    def new_id(self) -> str:
        return secrets.token_hex(24)

    @contextlib.contextmanager
    def room_for(self, count: int, *, is_new: bool = False) -> Iterator[None]:
        """Held while so many sessions are opened or revived."""
        self.check_open()
        most = self._own_settings.get("max_sessions")
        if most is not None and len(self.awake) + self._opening_count + count > most:
            _log.info("Limit reached: a tenant has %d sessions open", len(self.awake))
            raise CapacityError(f"This token may have {most} sessions open. Close one.")
        if is_new and self.store and self.store.used > self.store.quota:
            _log.info("Limit reached: parked sessions take %d bytes", self.store.used)
            raise CapacityError(
                f"Parked sessions take more than {size_text(self.store.quota)}. Close some, or raise max_parked_bytes."
            )
        self._opening_count += count
        try:
            yield
        finally:
            self._opening_count -= count

    def note_awake(self, session: RecordedSession) -> None:
        self.awake[session.id] = self._known[session.id] = session
        self._held.pop(session.id, None)

    def note_parked(self, session: RecordedSession) -> None:
        self.awake.pop(session.id, None)
        if session.request.changes.get("env") or session.request.toolbox:
            self._held[session.id] = session

    def note_ended(self, session: RecordedSession, how: str) -> None:
        for sessions in (self.awake, self._known, self._held):
            sessions.pop(session.id, None)
        if session.is_named:
            self._endings[session.id] = how
        if len(self._endings) > _ENDINGS_KEPT:
            del self._endings[next(iter(self._endings))]
