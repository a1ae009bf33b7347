"""The parked sessions in a `state_dir`, which several processes may share. Everything here blocks.

sessions/ID/record.json   its settings; the file's time is that of the session's last use
sessions/ID/lock          held by the process that has the session awake
sessions/ID/snapshot      renamed to `outdated` once the session has changed
sessions/ID/notes         those that were added while it was parked, as a line of JSON each
wanted/ID.park            asks the process that has the session to park it; ID.interrupt, to stop its cell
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
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from kernelexec.api.keeping.base import SessionInfo
from kernelexec.errors import ClosedError, InputError, KernelExecError, SnapshotError

_RECORD_VERSION = 1
_ID = re.compile(r"[0-9a-f]{48}")
_RECORD, _LOCK, _CURRENT, _OUTDATED, DRAFT = "record.json", "lock", "snapshot", "outdated", "draft"
_NOTES = "notes"
Wish = Literal["park", "interrupt"]
_WISHES: tuple[Wish, ...] = ("park", "interrupt")
_held_locks: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_locks_in_fork() -> None:
    """Or a child would hold them on after its parent has been killed."""
    for lock in list(_held_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_locks_in_fork)


@dataclass(frozen=True)
class Record:
    settings: dict[str, Any]  # Less `env`.
    env_names: list[str]
    uploaded: list[str]
    workdir: str | None
    keep_for: float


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
            is_later = fields.pop("version") != _RECORD_VERSION
            record = None if is_later else Record(**fields)
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ClosedError(f"The parked session's {_RECORD} is damaged. Start a new one.") from None
        if is_later:
            raise SnapshotError("The session was parked by a later kernelexec. Upgrade this one.")
        return record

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

    def ask_holder_to(self, wish: Wish) -> None:
        (self._store.folder / "wanted" / f"{self._id}.{wish}").touch()

    def withdraw_wishes(self) -> None:
        """They were meant for the last holder."""
        for wish in _WISHES:
            (self._store.folder / "wanted" / f"{self._id}.{wish}").unlink(missing_ok=True)

    def add_note(self, markdown: str) -> None:
        with open(self._path(_NOTES), "a", opener=_private) as file:
            file.write(f"\n{json.dumps(markdown)}")

    def notes(self) -> list[str]:
        found = []
        for line in self._path(_NOTES).read_text().splitlines() if self._path(_NOTES).exists() else ():
            with contextlib.suppress(ValueError):  # It is the first, or was cut by a full disk.
                found.append(json.loads(line))
        return found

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
        for name in (_OUTDATED, _NOTES):
            self._path(name).unlink(missing_ok=True)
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
        idle_seconds = time.time() - self.last_use()
        if idle_seconds <= self._store.keep_for:
            return False
        with contextlib.suppress(KernelExecError):  # The process that parked it may have promised more.
            record = self.read_record()
            return record is None or idle_seconds > record.keep_for
        return True

    def _leftovers(self) -> list[Path]:
        names = [DRAFT, _OUTDATED] if self.is_current() else [DRAFT]
        return [path for path in map(self._path, names) if path.exists()]

    def sweep(self) -> None:
        """Unless it is awake: remove it if it has expired, or else what a process that was killed left in it."""
        if not ((self.has_expired() or self._leftovers()) and self.try_lock()):
            return
        try:
            if self.has_expired():
                self.remove()
            for path in self._leftovers():
                path.unlink()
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

    def _names_in(self, name: str) -> list[str]:
        folder = self.folder / name
        return os.listdir(folder) if folder.exists() else []

    def _ids(self) -> list[str]:
        return list(filter(_ID.fullmatch, self._names_in("sessions")))

    def count(self, change: int, *, within_quota: bool = False) -> bool:
        """Return whether it was counted."""
        with self._counting:
            if within_quota and change > 0 and self.used + change > self.quota:
                return False
            self.used += change
            return True

    def sweep(self, last_uses: Mapping[str, float]) -> set[str]:
        """Remove what has expired, count the rest, and return their ids. `last_uses` are of those awake here."""
        sizes = {}
        for session_id in self._ids():
            place = Place(self, session_id)
            with contextlib.suppress(FileNotFoundError):  # It has been removed, here or by another process.
                if session_id in last_uses:
                    place.set_last_use(last_uses[session_id])
                place.sweep()
                place.last_use()
                sizes[session_id] = place.size()
        self.used = sum(sizes.values())
        return set(sizes)

    def take_wishes(self, session_ids: set[str]) -> list[tuple[str, str]]:
        """What other processes want of these sessions."""
        wishes = []
        for name in self._names_in("wanted"):
            session_id, _, wish = name.partition(".")
            if session_id in session_ids:
                (self.folder / "wanted" / name).unlink(missing_ok=True)
                wishes.append((session_id, wish))
        return wishes

    def listing(self) -> list[SessionInfo]:
        found = []
        for session_id in self._ids():
            place = Place(self, session_id)
            with contextlib.suppress(FileNotFoundError):
                is_parked = place.try_lock()
                place.unlock()
                if not is_parked or (place.snapshot() and not place.has_expired()):
                    found.append(SessionInfo(session_id, is_parked, place.last_use(), place.size()))
        return found
