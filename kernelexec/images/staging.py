"""Folders in the cache, which several processes share. Each appears whole, by a rename, or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

_READ_BY_ALL = stat.S_IRGRP | stat.S_IROTH
_RUN_BY_ALL = stat.S_IXGRP | stat.S_IXOTH


def make_folder(folder: Path) -> None:
    """Make a folder that the sandbox's user can enter, whatever the umask."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    for path in reversed(missing):
        path.mkdir(exist_ok=True)
        path.chmod(0o755)


def open_to_all(folder: Path) -> None:
    for path in (folder, *folder.rglob("*")):
        mode = path.lstat().st_mode
        if not stat.S_ISLNK(mode) and mode & _READ_BY_ALL != _READ_BY_ALL:
            path.chmod(mode | _READ_BY_ALL | (_RUN_BY_ALL if mode & stat.S_IXUSR else 0))


def link_tree(source: Path, target: Path) -> None:
    """A copy that takes no room."""
    shutil.copytree(source, target, symlinks=True, copy_function=os.link)


@contextlib.contextmanager
def locked(path: Path, mode: int) -> Iterator[int]:
    # NFS gives an exclusive lock only to a writer. Elsewhere a reader will do, as in a cache that another user built.
    as_writer = mode & fcntl.LOCK_EX and (os.access(path, os.W_OK) or not path.exists())
    descriptor = os.open(path, (os.O_RDWR if as_writer else os.O_RDONLY) | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, mode)
        yield descriptor
    finally:
        os.close(descriptor)


def make_once(folder: Path, fill: Callable[[Path, int], None]) -> None:
    """Unless `folder` is there, have `fill` make it. That is given a draft, and the descriptor of the lock on it."""
    if folder.exists():
        return
    draft = folder.with_name(f".{folder.name}.draft")
    with locked(folder.with_name(f".{folder.name}.lock"), fcntl.LOCK_EX) as lock:
        if folder.exists():  # Another process has made it meanwhile.
            return
        shutil.rmtree(draft, ignore_errors=True)
        try:
            make_folder(draft)
            fill(draft, lock)
            open_to_all(draft)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
