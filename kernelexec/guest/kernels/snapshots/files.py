"""The part that holds a sandbox's files, with their modes, times, links and holes.

Its content is the files' data. Each entry of its index is a kind, a path, a mode, a time and what the kind needs.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Collection, Iterator
from typing import Any

from .parts import Part, PartWriter, Span

_FOLDER, _FILE, _SYMBOLIC_LINK, _HARD_LINK, _PIPE = "folder", "file", "symlink", "link", "fifo"
_COPY_BYTES = 2**20
_BLOCK_BYTES = 512


class Packer:
    def __init__(self, writer: PartWriter, passed_over: Collection[str]) -> None:
        self.entries: list[list[Any]] = []
        self.lost: dict[str, str] = {}
        self._writer = writer
        self._passed_over = passed_over
        self._first_paths: dict[tuple[int, int], str] = {}  # Of the files with several names.

    def add_tree(self, top: str) -> None:
        with contextlib.ExitStack() as lent_modes:
            pending = self._add(top, lent_modes)
            self.entries.pop()  # Every sandbox has this folder, and in a container it is root's.
            while pending:
                path = pending.pop()
                try:
                    pending += self._add(path, lent_modes)
                except OSError as error:
                    self.lost[path] = f"the file could not be read ({error.strerror})"

    def _add(self, path: str, lent_modes: contextlib.ExitStack) -> list[str]:
        """Return what a folder holds."""
        if path in self._passed_over:
            return []
        info = os.lstat(path)
        mode = stat.S_IMODE(info.st_mode)
        common = [path, mode, info.st_mtime_ns]
        needed = stat.S_IRUSR | (stat.S_IXUSR if stat.S_ISDIR(info.st_mode) else 0)
        if mode & needed != needed:
            os.chmod(path, mode | needed)
            lent_modes.callback(os.chmod, path, mode)
        if stat.S_ISDIR(info.st_mode):
            self.entries.append([_FOLDER, *common])
            # In the order of the listing, which a tmpfs gives newest first.
            return [f"{path}/{name}" for name in os.listdir(path)]
        first_path = self._first_paths.setdefault((info.st_dev, info.st_ino), path) if info.st_nlink > 1 else path
        if first_path != path:
            self.entries.append([_HARD_LINK, *common, first_path])
        elif stat.S_ISREG(info.st_mode):
            self.entries.append([_FILE, *common, info.st_size, self._writer.size, self._add_data(path, info)])
        elif stat.S_ISLNK(info.st_mode):
            self.entries.append([_SYMBOLIC_LINK, *common, os.readlink(path)])
        elif stat.S_ISFIFO(info.st_mode):
            self.entries.append([_PIPE, *common])
        return []  # A socket is nothing without its process.

    def _add_data(self, path: str, info: os.stat_result) -> list[Span]:
        """Return where in the file each piece belongs."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            is_sparse = info.st_blocks * _BLOCK_BYTES < info.st_size
            pieces = list(_between_holes(descriptor, info.st_size)) if is_sparse else [(0, info.st_size)]
            for start, size in pieces:
                for offset in range(start, start + size, _COPY_BYTES):
                    wanted = min(_COPY_BYTES, start + size - offset)
                    if self._writer.write(os.pread(descriptor, wanted, offset)) != wanted:
                        raise OSError(errno.EIO, "it changed while it was read")
            return pieces
        finally:
            os.close(descriptor)


def _between_holes(descriptor: int, size: int) -> Iterator[Span]:
    end = 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:  # That one means only a hole is left. Others, that none can be found.
                yield end, size - end
            return
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end - start


def unpack(part: Part) -> dict[str, str]:
    """Return the files that are not as they were, with the reason. Raises OSError if there is no room."""
    lost = {}
    entries = part.index["entries"]
    for kind, path, _, _, *details in entries:
        try:
            _make(part, kind, path, details)
        except FileExistsError:  # A new home folder is not empty.
            if kind == _FOLDER and os.path.isdir(path):
                continue
            _remove(path)
            _make(part, kind, path, details)
        if kind == _FILE and part.masks:
            _, offset, pieces = details
            masking = part.masking_in((offset, sum(size for _, size in pieces)))
            if masking:
                lost[path] = f"{masking}, and has other letters in its place"
    # A folder comes after what it holds, which changes its time and may need its permission.
    for kind, path, mode, modified_ns, *_ in reversed(entries):
        os.utime(path, ns=(modified_ns, modified_ns), follow_symlinks=False)
        if kind in (_FOLDER, _FILE, _PIPE):
            os.chmod(path, mode)
    return lost


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        for name in os.listdir(path):
            _remove(f"{path}/{name}")
        os.rmdir(path)
    else:
        os.unlink(path)


def _make(part: Part, kind: str, path: str, details: list[Any]) -> None:
    if kind == _FOLDER:
        os.mkdir(path)
    elif kind == _FILE:
        _make_file(part, path, *details)
    elif kind == _SYMBOLIC_LINK:
        os.symlink(details[0], path)
    elif kind == _HARD_LINK:
        os.link(details[0], path, follow_symlinks=False)
    else:
        os.mkfifo(path)


def _make_file(part: Part, path: str, size: int, offset: int, pieces: list[Span]) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        for start, piece_size in pieces:
            data = part.view((offset, piece_size))
            offset += piece_size
            while data:
                written = os.pwrite(descriptor, data, start)
                data = data[written:]
                start += written
        os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)
