"""A sandbox's files, through a descriptor on its tmpfs. That still reads after the sandbox is killed."""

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
    def __init__(self, root: int, user: int | None) -> None:
        """`user` owns the files, if that is not who the host runs as."""
        self._held = pinned(root)
        self._user = user

    def _root(self) -> int:
        return self._held.fileno()  # Which raises once it is closed, when its number may be another file's.

    def close(self) -> None:
        self._held.close()

    def are_few(self) -> bool:
        disk = os.statvfs(self._root())
        used_bytes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
        return disk.f_files - disk.f_ffree < _FEW_FILES and used_bytes < _FEW_BYTES

    def put(self, path: str, source: BinaryIO, mode: int) -> Stamp:
        with self._as_user():
            return super().put(path, source, mode)

    @contextlib.contextmanager
    def _as_user(self) -> Iterator[None]:
        """Root has no identity on the sandbox's tmpfs. These calls act on one thread."""
        if self._user is None:
            yield
            return
        _libc.setfsgid(self._user)
        _libc.setfsuid(self._user)
        try:
            yield
        finally:
            _libc.setfsuid(0)
            _libc.setfsgid(os.getegid())
