"""Takes a session to its place in the store, and brings it back."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import time
import weakref
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import BinaryIO

from kernelexec.api.keeping.base import Policy
from kernelexec.api.keeping.store import DRAFT, Place, Record, Store
from kernelexec.backends.protocol import BackendSession, SandboxRequest, SessionBackend
from kernelexec.common.telemetry import error_name
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import CapacityError, ClosedError, InputError, SnapshotError, UnknownSessionError
from kernelexec.export.entries import Entry, Note
from kernelexec.result import Lost
from kernelexec.snapshots import file as snapshot_file
from kernelexec.snapshots.file import Draft, TooLargeError, failing_as
from kernelexec.snapshots.manifest import Manifest, Packages

Save = Callable[[BinaryIO, int], Awaitable[object]]  # Is given the file, and the most that it may write.
_HANDOVER_POLL_SECONDS = 0.02
# These stay as they were, even if the session had them from an interpreter that is set up otherwise now.
_PART_OF_THE_STATE = ("language", "memory", "disk", "max_files")
_USING_STATE_DIR = "use state_dir"


class OverQuotaError(SnapshotError):
    pass


def record_of(settings: Settings, request: SandboxRequest, uploaded: list[str]) -> Record:
    """`settings` are the keeper's."""
    own = settings.replace(request.changes)  # With its paths made absolute.
    stored = own.model_dump(mode="json", include={*request.changes, *_PART_OF_THE_STATE} - {"env"})
    return Record(stored, sorted(own.env), uploaded, str(own.workdir) if own.workdir else None, own.keep_for)


def find_record(place: Place) -> Record:
    """This blocks."""
    with failing_as(_USING_STATE_DIR), contextlib.suppress(FileNotFoundError):
        record = place.read_record()
        if record and not place.has_expired():
            return record
    raise UnknownSessionError


async def claim(place: Place, patience: float) -> None:
    """Take the lock. If another process has the session awake, that one parks it once it is not in use."""
    deadline = time.monotonic() + patience
    while not await in_thread(_lock_or_ask, place):
        if time.monotonic() > deadline:
            raise CapacityError("Another process has the session, and has not let go of it. Try again later.")
        await asyncio.sleep(_HANDOVER_POLL_SECONDS)


def _lock_or_ask(place: Place) -> bool:
    find_record(place)
    with failing_as(_USING_STATE_DIR), contextlib.suppress(FileNotFoundError):  # The next try will tell of that.
        if place.try_lock():
            place.withdraw_wishes()
            return True
        place.ask_holder_to("park")
    return False


def interrupt_elsewhere(place: Place) -> None:
    """This blocks."""
    with failing_as(_USING_STATE_DIR), contextlib.suppress(FileNotFoundError):
        if not place.try_lock():
            place.ask_holder_to("interrupt")
        place.unlock()


async def store_snapshot(
    store: Store, place: Place, record: Record, save: Save, limit: int, *, within_quota: bool
) -> None:
    with failing_as(_USING_STATE_DIR):
        if not await in_thread(place.snapshot):  # The disk may have been full when the session was opened.
            await in_thread(place.create, record)
        old_size = await in_thread(place.size)
        room = store.quota - store.used + old_size if within_quota else limit
        with contextlib.closing(await in_thread(Draft, place.target, DRAFT)) as draft:
            try:
                await save(draft.file, min(room, limit))
            except TooLargeError:
                if room >= limit:
                    raise
                raise OverQuotaError("max_parked_bytes is used up.") from None
            growth = draft.file.tell() - old_size
            if not store.count(growth, within_quota=within_quota):  # Others were being parked meanwhile.
                raise OverQuotaError("max_parked_bytes is used up.")
            try:
                await in_thread(draft.commit)
            except SnapshotError:
                store.count(-growth)
                raise
        await in_thread(place.settle, record)


def cause_of(error: Exception) -> str:
    """Of a failure to park, for the log."""
    if isinstance(error, OverQuotaError | TooLargeError):
        return f"it is over {'max_parked_bytes' if isinstance(error, OverQuotaError) else 'max_snapshot_bytes'}"
    return error_name(error.__context__ or error)


class SavedNotebook:
    """A parked session's. It can be read until it is closed or dropped, even once the place has gone. This blocks."""

    def __init__(self, place: Place) -> None:
        path = place.snapshot()
        self._notes = place.notes() if path else []
        self._file = snapshot_file.open_file(path) if path else None
        self.close = weakref.finalize(self, self._file.close) if self._file else lambda: None

    def entries(self) -> list[Entry]:
        saved = snapshot_file.read(self._file).entries if self._file else []
        return [*saved, *map(Note, self._notes)]


def saved_entries(place: Place) -> list[Entry]:
    """This blocks."""
    with contextlib.closing(SavedNotebook(place)) as notebook:
        return notebook.entries()


async def revive(
    place: Place, backend: SessionBackend, request: SandboxRequest, policy: Policy | None
) -> tuple[BackendSession, list[Entry]]:
    """The place must have been claimed."""
    record = await in_thread(find_record, place)
    settings = backend.settings.replace(request.changes)
    _check_workdir(record, settings)
    path: Path | None = await in_thread(place.snapshot)
    if path is None:
        raise ClosedError(
            "The session's sandbox ended before it was ever parked, so its variables and files are gone. "
            "Start a new one."
        )
    with await in_thread(snapshot_file.open_file, path) as file:
        contents = await in_thread(snapshot_file.read, file)
        reason = "the values of env= are not stored, and it was not given again"
        lost = [Lost(None, f"${name}", reason) for name in record.env_names if name not in settings.env]
        manifest = with_lost(contents.manifest, lost)
        if policy:
            manifest = _with_allowed_packages(manifest, policy)
        if path != place.target:
            manifest = _rolled_back(manifest)
        notes = await in_thread(place.notes)
        return await backend.resume(request, file, manifest), [*contents.entries, *map(Note, notes)]


def _check_workdir(record: Record, settings: Settings) -> None:
    """Its open files would be opened again in the other folder, and written to."""
    if record.workdir != (str(settings.workdir) if settings.workdir else None):
        had = "another workdir" if record.workdir else "no workdir"
        raise SnapshotError(f"The session was parked with {had}. Only an interpreter that has the same can revive it.")


def with_lost(manifest: Manifest, lost: list[Lost]) -> Manifest:
    return manifest.model_copy(update={"lost": [*manifest.lost, *lost]})


def _with_allowed_packages(manifest: Manifest, policy: Policy) -> Manifest:
    installs = []
    lost = []
    for asked in manifest.installs:
        try:
            policy.check_packages(asked.packages, asked.r_packages)
            installs.append(asked)
        except InputError:
            installs.append(Packages())
            names = (*asked.packages, *asked.r_packages)
            lost += [Lost(None, f"the package {name}", "the server no longer allows it") for name in names]
    return with_lost(manifest.model_copy(update={"installs": installs}), lost)


def _rolled_back(manifest: Manifest) -> Manifest:
    moment = datetime.datetime.fromtimestamp(manifest.saved_at, datetime.UTC)
    gap = Lost(
        None,
        f"everything since {moment:%Y-%m-%d %H:%M:%S} UTC",
        "the session ended without being saved, and is back at its last snapshot",
    )
    return manifest.model_copy(update={"lost": [gap, *manifest.lost], "is_rolled_back": True})
