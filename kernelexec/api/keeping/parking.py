"""Takes a session to its place in the store, and brings it back."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import BinaryIO

from kernelexec.api.keeping.store import DRAFT, Place, Record, Store
from kernelexec.backends.protocol import BackendSession, SandboxRequest, SessionBackend
from kernelexec.common.threads import in_thread
from kernelexec.errors import CapacityError, ClosedError, SnapshotError, UnknownSessionError
from kernelexec.export.entries import Entry
from kernelexec.result import Lost
from kernelexec.snapshots import file as snapshot_file
from kernelexec.snapshots.file import Draft, failing_as
from kernelexec.snapshots.manifest import Manifest

NO_SUCH_SESSION = "There is no such session. It may have been closed, or have expired. Start a new one."
_HANDOVER_POLL_SECONDS = 0.02
_USING_STATE_DIR = "use state_dir"


class OverQuotaError(SnapshotError):
    pass


def record_of(backend: SessionBackend, request: SandboxRequest, uploaded: list[str]) -> Record:
    settings = backend.settings.replace(request.changes)  # With its paths made absolute.
    stored = settings.model_dump(mode="json", include=request.changes.keys() - {"env"})
    return Record(stored, sorted(request.changes.get("env", ())), uploaded)


def find_record(place: Place) -> Record:
    """This blocks."""
    with failing_as(_USING_STATE_DIR):
        with contextlib.suppress(FileNotFoundError):
            if place.has_expired():
                place.tidy()
        record = place.read_record()
    if record is None:
        raise UnknownSessionError(NO_SUCH_SESSION)
    return record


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
            return True
        place.ask_for()
    return False


async def store_snapshot(
    store: Store,
    place: Place,
    record: Record,
    save: Callable[[BinaryIO, int], Awaitable[object]],
    *,
    within_quota: bool,
) -> None:
    """`save` is given the file, and the most that it may write."""
    with failing_as(_USING_STATE_DIR):
        if not await in_thread(place.snapshot):  # The disk may have been full when the session was opened.
            await in_thread(place.create, record)
        old_size = await in_thread(place.size)
        room = store.quota - store.used + old_size if within_quota else 2**63
        if room <= 0:
            raise OverQuotaError("max_parked_bytes is used up.")
        with contextlib.closing(await in_thread(Draft, place.target, DRAFT)) as draft:
            await save(draft.file, room)
            growth = draft.file.tell() - old_size
            if not store.count(growth, within_quota=within_quota):  # Others were being parked meanwhile.
                raise OverQuotaError("max_parked_bytes is used up.")
            try:
                await in_thread(draft.commit)
            except SnapshotError:
                store.count(-growth)
                raise
        await in_thread(place.settle, record)


def saved_entries(place: Place) -> list[Entry]:
    """This blocks."""
    path = place.snapshot()
    if path is None:
        return []
    with snapshot_file.open_file(path) as file:
        return snapshot_file.read(file).entries


async def revive(place: Place, backend: SessionBackend, request: SandboxRequest) -> tuple[BackendSession, list[Entry]]:
    """The place must have been claimed."""
    record = await in_thread(find_record, place)
    path: Path | None = await in_thread(place.snapshot)
    if path is None:
        raise ClosedError(
            "The session's sandbox ended before it was ever parked, so its variables and files are gone. "
            "Start a new one."
        )
    with await in_thread(snapshot_file.open_file, path) as file:
        contents = await in_thread(snapshot_file.read, file)
        given = backend.settings.replace(request.changes).env
        reason = "the values of env= are not stored, and it was not given again"
        lost = [Lost(None, f"${name}", reason) for name in record.env_names if name not in given]
        manifest = contents.manifest.model_copy(update={"lost": [*contents.manifest.lost, *lost]})
        if path != place.target:
            manifest = _rolled_back(manifest)
        return await backend.resume(request, file, manifest), contents.entries


def _rolled_back(manifest: Manifest) -> Manifest:
    moment = datetime.datetime.fromtimestamp(manifest.saved_at, datetime.UTC)
    gap = Lost(
        None,
        f"everything since {moment:%Y-%m-%d %H:%M:%S} UTC",
        "the session ended without being saved, and is back at its last snapshot",
    )
    return manifest.model_copy(update={"lost": [gap, *manifest.lost], "is_rolled_back": True})
