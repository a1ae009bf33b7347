"""The parked sessions in a `state_dir`, which several processes may share. Everything here blocks.

sessions/ID/record.json   its settings; the file's time is that of the session's last use
sessions/ID/lock          held by the process that has the session awake
sessions/ID/snapshot      renamed to `outdated` once the session has changed
wanted/ID                 asks the process that has the session to park it
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import json
import os
import re
import shutil
import threading
import time
import weakref
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kernelexec.api.keeping.base import SessionInfo
from kernelexec.errors import InputError, SnapshotError

_RECORD_VERSION = 1
_ID = re.compile(r"[0-9a-f]{48}")
_RECORD, _LOCK, _CURRENT, _OUTDATED, DRAFT = "record.json", "lock", "snapshot", "outdated", "draft"
_held_locks: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_locks_in_fork() -> None:
    """Or a child would hold them on after its parent has been killed."""
    for lock in list(_held_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_locks_in_fork)


@dataclass(frozen=True)
class Record:
    settings: dict[str, Any]  # Those that the session changed, less `env`.
    env_names: list[str]
    uploaded: list[str]


class Place:
    """One session's folder."""

    def __init__(self, store: Store, session_id: str) -> None:
        self._store = store
        self._id = session_id
        self._lock: io.FileIO | None = None

    def _path(self, name: str = "") -> Path:
        return self._store.folder / "sessions" / self._id / name

    def create(self, record: Record) -> None:
        """This takes the lock. It does no harm if the place is there already."""
        self._store.make_folders()
        self._path().mkdir(mode=0o700, exist_ok=True)
        while not self.try_lock():  # Only a listing can have it, and not for long.
            time.sleep(0.001)
        self._write_record(record, sync=False)

    def _write_record(self, record: Record, *, sync: bool) -> None:
        draft = self._path(f"{_RECORD}.draft")
        with open(draft, "w", opener=_private) as file:
            json.dump({"version": _RECORD_VERSION, **asdict(record)}, file)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        draft.replace(self._path(_RECORD))

    def read_record(self) -> Record | None:
        try:
            fields = json.loads(self._path(_RECORD).read_bytes())
            if fields["version"] != _RECORD_VERSION:
                raise SnapshotError("The session was parked by a later kernelexec. Upgrade this one.")
            return Record(dict(fields["settings"]), list(fields["env_names"]), list(fields["uploaded"]))
        except FileNotFoundError:
            return None
        except SnapshotError:
            raise
        except (ValueError, LookupError, TypeError):
            raise SnapshotError(f"The parked session's {_RECORD} is damaged.") from None

    def try_lock(self) -> bool:
        """Raises FileNotFoundError if the place is not there."""
        if self._lock:
            return True
        lock = io.FileIO(self._path(_LOCK), "a", opener=_private)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return False
        _held_locks.add(lock)
        self._lock = lock
        return True

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def ask_for(self) -> None:
        (self._store.folder / "wanted" / self._id).touch()

    def snapshot(self) -> Path | None:
        return next((path for path in map(self._path, (_CURRENT, _OUTDATED)) if path.exists()), None)

    def is_current(self) -> bool:
        """Whether the snapshot has all that the session has done."""
        return self._path(_CURRENT).exists()

    def mark_changed(self) -> None:
        """A rename works on a full disk too."""
        self._path(_CURRENT).replace(self._path(_OUTDATED))
        self.set_last_use(time.time())

    @property
    def target(self) -> Path:
        """Where a new snapshot goes."""
        return self._path(_CURRENT)

    def settle(self, record: Record) -> None:
        """Once a new snapshot is at `target`."""
        self._write_record(record, sync=True)
        self._path(_OUTDATED).unlink(missing_ok=True)
        folder = os.open(self._path(), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def size(self) -> int:
        with contextlib.suppress(FileNotFoundError):  # Another process is replacing or removing it.
            snapshot = self.snapshot()
            return snapshot.stat().st_size if snapshot else 0
        return 0

    def set_last_use(self, moment: float) -> None:
        os.utime(self._path(_RECORD), (moment, moment))

    def last_use(self) -> float:
        """Raises FileNotFoundError if the place is not there."""
        record = self._path(_RECORD)
        return (record if record.exists() else self._path()).stat().st_mtime

    def has_expired(self) -> bool:
        return time.time() - self.last_use() > self._store.keep_for

    def tidy(self) -> None:
        """Remove it if it has expired, and what a process that was killed has left in it."""
        leftovers = [DRAFT, _OUTDATED] if self.is_current() else [DRAFT]
        has_work = self.has_expired() or any(self._path(name).exists() for name in leftovers)
        if not (has_work and self.try_lock()):
            return
        try:
            if self.has_expired():
                self.remove()
            for name in [DRAFT, _OUTDATED] if self.is_current() else [DRAFT]:
                self._path(name).unlink(missing_ok=True)
        finally:
            self.unlock()

    def remove(self) -> None:
        self._store.count(-self.size())
        self._path(_RECORD).unlink(missing_ok=True)  # First, as without it there is no session.
        shutil.rmtree(self._path(), ignore_errors=True)
        self.unlock()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Store:
    def __init__(self, folder: Path, keep_for: float, quota: int) -> None:
        self.folder = folder
        self.keep_for = keep_for
        self.quota = quota
        self.used = 0  # By the snapshots. Another process's changes are seen at the next sweep.
        self._counting = threading.Lock()
        try:
            self.make_folders()
            if not os.access(folder / "sessions", os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # Those may pass.
                raise InputError(f"Bad setting: state_dir: cannot write to {folder}: {error.strerror}.") from None

    def make_folders(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("sessions", "wanted"):
            (self.folder / name).mkdir(mode=0o700, exist_ok=True)

    def place(self, session_id: str) -> Place | None:
        """None if no session could have this id."""
        return Place(self, session_id) if _ID.fullmatch(session_id) else None

    def _ids_in(self, name: str) -> list[str]:
        folder = self.folder / name
        return list(filter(_ID.fullmatch, os.listdir(folder))) if folder.exists() else []

    def count(self, change: int, *, within_quota: bool = False) -> bool:
        """Return whether it was counted."""
        with self._counting:
            if within_quota and change > 0 and self.used + change > self.quota:
                return False
            self.used += change
            return True

    def sweep(self) -> set[str]:
        """Remove what has expired, count the rest, and return their ids."""
        sizes = {}
        for session_id in self._ids_in("sessions"):
            place = Place(self, session_id)
            with contextlib.suppress(FileNotFoundError):  # It has been removed, here or by another process.
                place.tidy()
                place.last_use()
                sizes[session_id] = place.size()
        self.used = sum(sizes.values())
        return set(sizes)

    def take_requests(self, session_ids: set[str]) -> set[str]:
        """Those of these sessions that another process wants."""
        wanted = session_ids.intersection(self._ids_in("wanted"))
        for session_id in wanted:
            (self.folder / "wanted" / session_id).unlink(missing_ok=True)
        return wanted

    def listing(self) -> list[SessionInfo]:
        found = []
        for session_id in self._ids_in("sessions"):
            place = Place(self, session_id)
            with contextlib.suppress(FileNotFoundError):
                is_parked = place.try_lock()
                place.unlock()
                if not is_parked or (place.snapshot() and not place.has_expired()):
                    found.append(SessionInfo(session_id, is_parked, place.last_use(), place.size()))
        return found
