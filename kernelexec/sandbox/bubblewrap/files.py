"""A sandbox's files, through descriptors. These still read after the sandbox is killed."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import BinaryIO

from kernelexec.common.sizes import KIB
from kernelexec.guest.file_tree import FileTree, Stamp
from kernelexec.sandbox.descriptors import pinned

_libc = ctypes.CDLL(None)
_FEW_FILES, _FEW_BYTES = 64, 256 * KIB


class TmpfsFiles(FileTree):
    def __init__(self, root: int, user: int | None, *, lends_modes: bool = True) -> None:
        """`user` owns the files, if that is not who the host runs as."""
        super().__init__(root, lends_modes=lends_modes)
        self._held = pinned(root)
        self._user = user

    def _root(self) -> int:
        return self._held.fileno()  # Which raises once it is closed, when its number may be another file's.

    def close(self) -> None:
        self._held.close()

    def used_bytes(self) -> int:
        disk = os.statvfs(self._root())
        return (disk.f_blocks - disk.f_bfree) * disk.f_frsize

    def are_few(self) -> bool:
        disk = os.statvfs(self._root())
        return disk.f_files - disk.f_ffree < _FEW_FILES and self.used_bytes() < _FEW_BYTES

    def put(self, path: str, source: BinaryIO, mode: int) -> Stamp:
        with _acting_as(self._user):  # Root has no identity on the sandbox's tmpfs.
            return super().put(path, source, mode)


class FilesWithWorkdir:
    """The workspace is a host folder. A root host goes there as the sandbox's user, and can read no more than it."""

    def __init__(self, own: TmpfsFiles, above_workdir: int, user: int | None) -> None:
        self._own = own
        self._workdir = TmpfsFiles(above_workdir, None, lends_modes=False)
        self._user = user

    @contextlib.contextmanager
    def _tree_for(self, path: str) -> Iterator[FileTree]:
        if path.partition("/")[0] != "work":
            yield self._own
            return
        with _acting_as(self._user):
            yield self._workdir

    def used_bytes(self) -> int:
        return self._own.used_bytes()

    def are_few(self) -> bool:
        return False

    def put(self, path: str, source: BinaryIO, mode: int) -> Stamp:
        with self._tree_for(path) as tree:
            return tree.put(path, source, mode)

    def scan(self, folder: str, *, hidden: bool, since_ns: int = 0) -> dict[str, Stamp]:
        with self._tree_for(folder) as tree:
            return tree.scan(folder, hidden=hidden, since_ns=since_ns)

    def size(self, path: str) -> int:
        with self._tree_for(path) as tree:
            return tree.size(path)

    def read(self, path: str, size: int) -> bytes:
        with self._tree_for(path) as tree:
            return tree.read(path, size)

    def close(self) -> None:
        self._own.close()
        self._workdir.close()


@contextlib.contextmanager
def _acting_as(user: int | None) -> Iterator[None]:
    """On files, and on this thread alone."""
    if user is None:
        yield
        return
    _libc.setfsgid(user)
    _libc.setfsuid(user)
    try:
        yield
    finally:
        _libc.setfsuid(0)
        _libc.setfsgid(os.getegid())
