"""A sandbox's files through a descriptor on its tmpfs, which a cell may have filled with traps.

Every step opens one name without following links, and only regular files are ever read.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from typing import BinaryIO

from .descriptors import pinned
from .runtime import Stamp

_libc = ctypes.CDLL(None)
_LONGEST_PATH = 1024
_DEEPEST = 100


@contextlib.contextmanager
def _opened(parent: int, name: str, *, folder: bool) -> Iterator[int]:
    # Without O_NONBLOCK, a FIFO or a lease would hold the host up.
    flags = os.O_RDONLY | os.O_NONBLOCK | (os.O_DIRECTORY if folder else 0)
    needed, mode = 0o500 if folder else 0o400, None
    try:
        descriptor = os.open(name, flags | os.O_NOFOLLOW, dir_fd=parent)
    except PermissionError:
        descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    pinned_path = f"/proc/self/fd/{descriptor}"
    try:
        found = os.fstat(descriptor).st_mode
        if not (stat.S_ISDIR if folder else stat.S_ISREG)(found):
            raise OSError(errno.ENOENT, "not a folder" if folder else "not a file")
        if found & needed != needed and os.geteuid():  # The owner's own modes are lent for a moment.
            os.chmod(pinned_path, (mode := found) | needed)
            os.dup2(reopened := os.open(pinned_path, flags), descriptor, inheritable=False)
            os.close(reopened)
        yield descriptor
    finally:
        if mode is not None:
            os.chmod(pinned_path, mode)
        os.close(descriptor)


class Workspace:
    def __init__(self, root: int, user: int | None) -> None:
        """`user` owns the files, if that is not who the host runs as."""
        self._root = pinned(root)
        self._user = user

    def close(self) -> None:
        self._root.close()

    @contextlib.contextmanager
    def _folder(self, names: list[str], *, make: bool = False) -> Iterator[int]:
        with contextlib.ExitStack() as stack:
            folder = self._root.fileno()
            for name in names:
                if make:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, 0o755, dir_fd=folder)
                folder = stack.enter_context(_opened(folder, name, folder=True))
            yield folder

    @contextlib.contextmanager
    def _as_user(self) -> Iterator[None]:
        # These two calls act on one thread. Root has no identity on the sandbox's tmpfs.
        if self._user is not None:
            _libc.setfsgid(self._user), _libc.setfsuid(self._user)
        try:
            yield
        finally:
            if self._user is not None:
                _libc.setfsuid(0), _libc.setfsgid(os.getegid())

    def put(self, path: str, source: BinaryIO, mode: int) -> Stamp:
        *parents, name = path.split("/")
        draft = f".upload-{secrets.token_hex(8)}"
        with self._as_user(), self._folder(parents, make=True) as folder:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
            try:
                with open(descriptor, "wb") as file:
                    shutil.copyfileobj(source, file, 1 << 18)
                    file.flush()
                    os.fchmod(descriptor, mode)
                    # File times move in ticks, so a change within this one would otherwise go unseen.
                    os.utime(descriptor, (moment := time.time() - 0.05, moment))
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(draft, dir_fd=folder)
                raise
            return Stamp.of(os.stat(name, dir_fd=folder, follow_symlinks=False))

    def are_few(self) -> bool:
        disk = os.statvfs(self._root.fileno())
        return disk.f_files - disk.f_ffree < 64 and (disk.f_blocks - disk.f_bfree) * disk.f_frsize < 2**18

    def scan(self, folder: str, *, hidden: bool) -> dict[str, Stamp]:
        stamps: dict[str, Stamp] = {}
        *parents, name = folder.split("/")
        with self._folder(parents) as parent:
            self._scan(parent, name, "", hidden, stamps)
        return stamps

    def _scan(self, parent: int, name: str, prefix: str, hidden: bool, stamps: dict[str, Stamp]) -> None:
        # A running process may remove or swap any entry on the way.
        with (
            contextlib.suppress(OSError),
            _opened(parent, name, folder=True) as folder,
            os.scandir(folder) as entries,
        ):
            for entry in entries:
                if entry.name.startswith(".") and not hidden:
                    continue
                path = prefix + entry.name
                if entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(OSError):
                        stamps[path] = Stamp.of(entry.stat(follow_symlinks=False))
                elif entry.is_dir(follow_symlinks=False):
                    if len(path) < _LONGEST_PATH and path.count("/") < _DEEPEST:
                        self._scan(folder, entry.name, f"{path}/", hidden, stamps)
                    else:
                        stamps[f"{path}/"] = Stamp(0, entry.inode(), 0, 0)  # Reported as left out.

    @contextlib.contextmanager
    def _file(self, path: str) -> Iterator[int]:
        *parents, name = path.split("/")
        with self._folder(parents) as folder, _opened(folder, name, folder=False) as descriptor:
            yield descriptor

    def size(self, path: str) -> int:
        with self._file(path) as descriptor:
            return os.fstat(descriptor).st_size

    def read(self, path: str, size: int) -> bytes:
        with self._file(path) as descriptor, open(descriptor, "rb", closefd=False) as file:
            return file.read(min(size, os.fstat(descriptor).st_size))
