"""A container's files, for the host. The answer is a line of JSON, then any content."""

import contextlib
import errno
import json
import os
import socket
import stat
import time
from collections.abc import Iterator
from typing import Any, BinaryIO


def _plain(path: str) -> str:
    """Links lead nowhere that a cell could not go, but files are to mean the same on every runtime."""
    if os.path.realpath(path) != path:
        raise OSError(errno.ENOTDIR, "not a folder")
    return path


@contextlib.contextmanager
def _readable(path: str) -> Iterator[None]:
    """Lend the owner the modes that it takes to read `path`."""
    with contextlib.ExitStack() as undo:
        parts = path.split("/")
        for step in ("/".join(parts[:end]) for end in range(2, len(parts) + 1)):
            mode = os.lstat(step).st_mode
            needed = 0o500 if stat.S_ISDIR(mode) else 0o400
            if mode & needed != needed:
                os.chmod(step, mode | needed)
                undo.callback(os.chmod, step, mode)
        yield


def _stamp(path: str) -> list[int]:
    info = os.lstat(path)
    return [info.st_size, info.st_ino, info.st_mtime_ns, info.st_ctime_ns, bool(info.st_mode & stat.S_IXUSR)]


def _scan(folder: str, prefix: str, hidden: bool, stamps: dict[str, list[int]]) -> dict[str, list[int]]:
    with contextlib.suppress(OSError), _readable(folder), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") and not hidden:
                continue
            name = prefix + entry.name
            if entry.is_file(follow_symlinks=False):
                stamps[name] = _stamp(entry.path)
            elif entry.is_dir(follow_symlinks=False):
                if len(name) < 1024 and name.count("/") < 100:
                    _scan(entry.path, f"{name}/", hidden, stamps)
                else:
                    stamps[f"{name}/"] = [0, 0, 0, 0, False]
    return stamps


def _put(path: str, mode: int, stream: BinaryIO) -> None:
    folder = _plain(os.path.dirname(path))
    os.makedirs(folder, exist_ok=True)
    draft = f"{folder}/.upload-{os.urandom(8).hex()}"
    try:
        with open(draft, "xb") as file:
            stream.write(b"0\n")
            stream.flush()
            while data := stream.read(1 << 20):
                file.write(data)
        os.chmod(draft, mode)
        os.utime(draft, (moment := time.time() - 0.05, moment))
        os.rename(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def serve(request: dict[str, Any], connection: socket.socket) -> None:
    connection.settimeout(60)
    path = f"/{request['path']}"
    with contextlib.suppress(OSError), connection, connection.makefile("rwb") as stream:

        def answer(value: Any) -> None:
            stream.write(json.dumps(value).encode() + b"\n")

        try:
            if request["do"] == "scan":
                answer(_scan(path, "", request["hidden"], {}))
            elif request["do"] == "put":
                _put(path, request["mode"], stream)  # type: ignore[arg-type]
                answer({"": _stamp(path)})
            else:
                with _readable(path):
                    if not stat.S_ISREG((info := os.lstat(_plain(path))).st_mode):
                        raise OSError(errno.ENOENT, "not a file")
                    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                        answer(info.st_size)
                        left = request.get("size", 0)
                        while data := file.read(min(left, 1 << 20)):
                            left -= stream.write(data)
        except OSError as error:
            answer(-(error.errno or errno.EIO))
