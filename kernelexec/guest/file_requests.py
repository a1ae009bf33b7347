"""Any of a sandbox's files, with a cell's own rights and view. So links are followed, and no path needs checking.

The answer on stdout is a line of JSON with `value` or `errno`, then any content.
"""

import contextlib
import errno
import json
import os
import shutil
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO

_COPY_BYTES = 2**20
_MOST_ENTRIES = 25_000
Entry = dict[str, Any]


def serve(request: dict[str, Any]) -> None:
    arguments = dict(request)
    action = _ACTIONS[arguments.pop("do")]
    with open(1, "wb") as answer, contextlib.ExitStack() as opened:
        content = None
        try:
            value = action(**arguments)
            if action is _read:
                content = opened.enter_context(value)
                value = None
            head = {"value": value}
        except OSError as error:
            head = {"errno": error.errno or errno.EIO}
        answer.write(json.dumps(head).encode() + b"\n")
        if content:
            shutil.copyfileobj(content, answer, _COPY_BYTES)


def _entry(path: str) -> Entry:
    """Of a link, the mode is that of what it leads to, if that is there."""
    own = os.lstat(path)
    is_link = stat.S_ISLNK(own.st_mode)
    return {
        "path": os.fsencode(path).decode(errors="replace"),
        "size": own.st_size,
        "mode": os.stat(path).st_mode if is_link and os.path.exists(path) else own.st_mode,
        "modified": own.st_mtime,
        "is_users": own.st_uid == os.getuid(),
        "target": os.fsencode(os.path.realpath(path)).decode(errors="replace") if is_link else None,
    }


def _list(path: str, depth: int) -> list[Entry]:
    entries = []
    for entry in _entries_below(path, depth):
        entries.append(entry)
        if len(entries) > _MOST_ENTRIES:
            raise OSError(errno.E2BIG, "too many files")
    return entries


def _entries_below(folder: str, depth: int) -> Iterator[Entry]:
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        with contextlib.suppress(FileNotFoundError, PermissionError):  # It has just gone, or is a closed folder.
            entry = _entry(path)
            yield entry
            if depth > 1 and stat.S_ISDIR(entry["mode"]) and entry["target"] is None:
                yield from _entries_below(path, depth - 1)


def _make_folder(path: str) -> Entry:
    if os.path.lexists(path) and not os.path.isdir(path):
        raise OSError(errno.ENOTDIR, "a file is in its place")
    os.makedirs(path)
    return _entry(path)


def _make_parent(path: str) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    except FileExistsError:
        raise OSError(errno.ENOTDIR, "a file is in its place") from None


def _move(path: str, destination: str) -> Entry:
    os.lstat(path)
    _make_parent(destination)
    try:
        os.rename(path, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _check_removable(path)
        if os.path.isdir(destination) and not os.path.islink(destination):
            if not os.path.isdir(path):
                raise OSError(errno.EISDIR, "a folder is in its place") from None
            os.rmdir(destination)
        shutil.move(path, destination)  # Each top folder is a mount of its own.
    return _entry(destination)


def _check_removable(path: str) -> None:
    """Or a top folder would be emptied before that was found out."""
    if os.path.lexists(path) and not os.access(os.path.dirname(path), os.W_OK):
        raise OSError(errno.EPERM, "its folder cannot be changed")


def _remove(path: str) -> None:
    _check_removable(path)
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _check_regular(path: str) -> None:
    """A pipe or a device could hold the request up for ever."""
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")


def _read(path: str) -> BinaryIO:
    _check_regular(path)
    return open(path, "rb")


def _write(paths: list[str]) -> None:
    """Each content comes on stdin in pieces, after their sizes. A size of 0 ends it."""
    with open(0, "rb") as source:
        for path in paths:
            _write_whole(os.path.realpath(path), source)


def _write_whole(path: str, source: BinaryIO) -> None:
    """If the disk fills up or the upload breaks off, a file that was there stays as it was."""
    _make_parent(path)
    is_there = os.path.exists(path)
    if is_there:
        _check_regular(path)
    draft = os.path.join(os.path.dirname(path), f".upload-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as file:
            file.writelines(_pieces(source))
        if is_there:
            shutil.copymode(path, draft)
        os.rename(draft, path)
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)


def _pieces(source: BinaryIO) -> Iterator[bytes]:
    for size in source:
        if int(size) == 0:
            return
        yield source.read(int(size))
    raise OSError(errno.EPIPE, "the upload broke off")


_ACTIONS: dict[str, Any] = {
    "stat": _entry,
    "list": _list,
    "make_folder": _make_folder,
    "move": _move,
    "remove": _remove,
    "read": _read,
    "write": _write,
}
