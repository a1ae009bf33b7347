"""A sandbox's regular files, which a cell may have surrounded with traps.

Every step opens one name without following links, and only regular files are ever read. Under
bubblewrap the host runs this over a descriptor, and in a container pid 1 does. So it uses the
standard library alone.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

_LONGEST_PATH, _DEEPEST = 1024, 100
# Without O_NONBLOCK, a FIFO or a lease would hold the reader up. With O_DIRECTORY, gVisor follows a link.
_READING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)
_COPY_BYTES = 2**18
# File times move in ticks. With an upload dated this far back, a change in the same tick still shows.
_BACKDATE_SECONDS = 0.05


class Stamp(NamedTuple):
    """Tells that a file has changed, without reading it."""

    size: int
    inode: int
    modified_ns: int
    changed_ns: int
    is_executable: bool

    @classmethod
    def of(cls, info: os.stat_result) -> Stamp:
        fields = (info.st_size, info.st_ino, info.st_mtime_ns, info.st_ctime_ns, info.st_mode & stat.S_IXUSR != 0)
        return tuple.__new__(cls, fields)  # The usual way would take as long as the `stat`.


class _Opened:
    """A descriptor of a folder or a regular file, for a `with` block. Each file that is read passes through here."""

    def __init__(self, parent: int, name: str, *, is_folder: bool, lends_modes: bool) -> None:
        self._lent_mode: int | None = None
        try:
            self._descriptor = os.open(name, _READING | os.O_NOFOLLOW, dir_fd=parent)
        except PermissionError:
            if not lends_modes:
                raise
            self._descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        try:
            info = os.fstat(self._descriptor)
            mode, self.size = info.st_mode, info.st_size
            if not (stat.S_ISDIR(mode) if is_folder else stat.S_ISREG(mode)):
                raise OSError(errno.ENOENT, "not a folder" if is_folder else "not a file")
            needed = stat.S_IRUSR | (stat.S_IXUSR if is_folder else 0)
            if lends_modes and mode & needed != needed and os.geteuid() != 0:
                self._reopen_with(mode, needed)
        except BaseException:
            self.__exit__()
            raise

    def _reopen_with(self, mode: int, needed: int) -> None:
        """The owner's own modes are lent for a moment."""
        same_file = f"/proc/self/fd/{self._descriptor}"
        os.chmod(same_file, mode | needed)
        self._lent_mode = mode
        readable = os.open(same_file, _READING)
        os.close(self._descriptor)
        self._descriptor = readable

    def __enter__(self) -> int:
        return self._descriptor

    def __exit__(self, *_: object) -> None:
        try:
            if self._lent_mode is not None:
                os.chmod(f"/proc/self/fd/{self._descriptor}", self._lent_mode)
        finally:
            os.close(self._descriptor)


class _Parent:
    """The folder that a path is in, and its name there, for a `with` block."""

    def __init__(self, root: int, path: str, opened: Callable[..., _Opened], make: bool) -> None:
        *parents, self._name = path.split("/")
        self._folder = root
        self._on_the_way: list[_Opened] = []
        try:
            for parent in parents:
                if make and not os.access(parent, os.F_OK, dir_fd=self._folder, follow_symlinks=False):
                    os.mkdir(parent, 0o755, dir_fd=self._folder)
                self._on_the_way.append(opened(self._folder, parent, is_folder=True))
                self._folder = self._on_the_way[-1].__enter__()
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> tuple[int, str]:
        return self._folder, self._name

    def __exit__(self, *_: object) -> None:
        while self._on_the_way:
            self._on_the_way.pop().__exit__()


def _check_depth(path: str) -> None:
    if len(path) >= _LONGEST_PATH or path.count("/") >= _DEEPEST:
        raise OSError(errno.ENAMETOOLONG, "too deep")


class FileTree:
    """Paths are relative to the folder that `root` is open on. Every method blocks."""

    def __init__(self, root: int, *, lends_modes: bool) -> None:
        """`lends_modes` opens even what the owner has closed, by changing its mode for a moment."""
        self._root_descriptor = root
        self._opened = functools.partial(_Opened, lends_modes=lends_modes)

    def _root(self) -> int:
        return self._root_descriptor

    def _parent(self, path: str, *, make: bool = False) -> _Parent:
        return _Parent(self._root(), path, self._opened, make)

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[BinaryIO]:
        with (
            self._parent(path) as (folder, name),
            self._opened(folder, name, is_folder=False) as descriptor,
            open(descriptor, "rb", closefd=False) as file,
        ):
            yield file

    def size(self, path: str) -> int:
        with self.open(path) as file:
            return os.fstat(file.fileno()).st_size

    def read(self, path: str, size: int) -> bytes:
        """A small file gets no buffer, which would be most of its time."""
        with self._parent(path) as (folder, name):
            opened = self._opened(folder, name, is_folder=False)
            with opened as descriptor:
                size = min(size, opened.size)
                data = os.pread(descriptor, size, 0) if size <= _COPY_BYTES else b""
                if len(data) == size:
                    return data
                with open(descriptor, "rb", closefd=False) as file:
                    return file.read(size)

    def put(self, path: str, source: BinaryIO, mode: int) -> Stamp:
        """The file appears whole or not at all."""
        draft = f".upload-{os.urandom(8).hex()}"
        with self._parent(path, make=True) as (folder, name):
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
            try:
                with open(descriptor, "wb") as file:
                    shutil.copyfileobj(source, file, _COPY_BYTES)
                    file.flush()
                    os.fchmod(descriptor, mode)
                    moment = time.time() - _BACKDATE_SECONDS
                    os.utime(descriptor, (moment, moment))
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(draft, dir_fd=folder)
                raise
            return Stamp.of(os.stat(name, dir_fd=folder, follow_symlinks=False))

    def scan(self, folder: str, *, hidden: bool, since_ns: int = 0) -> dict[str, Stamp]:
        stamps: dict[str, Stamp] = {}
        stamp_of = Stamp.of

        def add_folder(parent: int, name: str, prefix: str) -> None:
            with self._opened(parent, name, is_folder=True) as opened, os.scandir(opened) as entries:
                for entry in entries:
                    if not hidden and entry.name.startswith("."):
                        continue
                    path = prefix + entry.name
                    try:
                        if entry.is_file(follow_symlinks=False):
                            info = entry.stat(follow_symlinks=False)
                            if info.st_ctime_ns >= since_ns:
                                stamps[path] = stamp_of(info)
                        elif entry.is_dir(follow_symlinks=False):
                            _check_depth(path)
                            add_folder(opened, entry.name, f"{path}/")
                    except (FileNotFoundError, NotADirectoryError):  # A running process has removed or swapped it.
                        continue
                    except OSError:  # No name may end in a slash, so the result will say that this was left out.
                        if not since_ns:
                            stamps[f"{path}/"] = Stamp(0, entry.inode(), 0, 0, False)

        with self._parent(folder) as (parent, name):
            add_folder(parent, name, "")
        return stamps
