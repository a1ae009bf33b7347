"""A sandbox's files, through descriptors. These still read after the sandbox is killed."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import BinaryIO

from kernelexec.common.sizes import KIB, bytes_in_use
from kernelexec.guest.file_tree import FileTree, Stamp
from kernelexec.sandbox.descriptors import pinned

_libc = ctypes.CDLL(None)
_FEW_FILES, _FEW_BYTES = 64, 256 * KIB


class _Tree(FileTree):
    def __init__(self, root: int, *, lends_modes: bool = True) -> None:
        super().__init__(root, lends_modes=lends_modes)
        self._held = pinned(root)

    def _root(self) -> int:
        return self._held.fileno()  # Which raises once it is closed, when its number may be another file's.

    def close(self) -> None:
        self._held.close()

    def usage(self) -> os.statvfs_result:
        return os.statvfs(self._root())


class SandboxFiles:
    """A sandbox's disk, its /run, and the host folder that is its workspace, if it has one."""

    def __init__(self, user: int | None, disk: int, run: int, above_workdir: int | None = None) -> None:
        """`user` owns the files, if that is not who the host runs as."""
        self._user = user
        self._disk = _Tree(disk)
        self._run = _Tree(run)
        self._workdir = None if above_workdir is None else _Tree(above_workdir, lends_modes=False)

    def _locate(self, path: str) -> tuple[_Tree, str, int | None]:
        """Its tree, its path there, and who must go there. In a workdir, root may read no more than a cell."""
        top, _, rest = path.partition("/")
        if top == "run":
            return self._run, rest, None
        if top == "work" and self._workdir:
            return self._workdir, path, self._user
        return self._disk, path, None

    def used_bytes(self) -> int:
        return bytes_in_use(self._disk.usage())

    def are_few(self) -> bool:
        disk = self._disk.usage()
        return not self._workdir and disk.f_files - disk.f_ffree < _FEW_FILES and bytes_in_use(disk) < _FEW_BYTES

    def put(self, path: str, source: BinaryIO, mode: int) -> Stamp:
        tree, path, _ = self._locate(path)
        with _acting_as(self._user):  # Root has no identity on the sandbox's tmpfs.
            return tree.put(path, source, mode)

    def scan(self, folder: str, *, hidden: bool, since_ns: int = 0) -> dict[str, Stamp]:
        tree, folder, user = self._locate(folder)
        with _acting_as(user):
            return tree.scan(folder, hidden=hidden, since_ns=since_ns)

    def size(self, path: str) -> int:
        tree, path, user = self._locate(path)
        with _acting_as(user):
            return tree.size(path)

    def read(self, path: str, size: int) -> bytes:
        tree, path, user = self._locate(path)
        if user is None:  # As for thousands of attachments.
            return tree.read(path, size)
        with _acting_as(user):
            return tree.read(path, size)

    def close(self) -> None:
        for tree in filter(None, (self._disk, self._run, self._workdir)):
            tree.close()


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
