"""The host's side of guest/container_init.py. Its answers are a cell's word, and are checked and bounded as such."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import logging
import os
import shutil
import socket
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import NonNegativeInt, TypeAdapter

from kernelexec.common.sizes import MIB
from kernelexec.common.telemetry import ignoring
from kernelexec.sandbox.descriptors import own, pinned
from kernelexec.sandbox.protocol import Stamp

_log = logging.getLogger(__name__)
_SEND_SECONDS, _FILE_SECONDS = 1, 30
_LONGEST_LISTING = 64 * MIB
_STAMPS = TypeAdapter(dict[str, tuple[NonNegativeInt, int, int, int, bool]])


class InitSocket:
    """Pid 1's socket, held by descriptor. Its folder is removed, so a cell can neither swap it nor write there."""

    def __init__(self, path: Path) -> None:
        self._held = pinned(os.open(path, os.O_PATH | os.O_NOFOLLOW))
        if not stat.S_ISSOCK(os.fstat(self._held.fileno()).st_mode):
            raise OSError(errno.ENOTSOCK, "the socket of pid 1 is not a socket")

    def dial(self, request: dict[str, Any]) -> socket.socket:
        """This blocks only if pid 1 has stopped reading, and then not for long."""
        if self._held.closed:
            raise ConnectionResetError("the sandbox is closed")
        line = json.dumps(request, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        connection = own(socket.socket(socket.AF_UNIX))
        try:
            connection.connect(f"/proc/self/fd/{self._held.fileno()}")
            connection.settimeout(_SEND_SECONDS)
            connection.sendall(line)
        except OSError:
            connection.close()
            raise
        connection.setblocking(False)
        return connection

    async def ask(self, **request: Any) -> socket.socket:
        """A connection, once pid 1 has said that it is ready for use."""
        connection = self.dial(request)
        try:
            if await asyncio.get_running_loop().sock_recv(connection, 1) != b"\n":
                raise ConnectionResetError("the sandbox's pid 1 hung up")
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        self._held.close()


def _read_answer(stream: BinaryIO) -> Any:
    try:
        value = json.loads(stream.readline(_LONGEST_LISTING))
    except (ValueError, RecursionError):
        raise OSError(errno.EPROTO, "the sandbox gave no proper answer") from None
    if isinstance(value, int) and -value in errno.errorcode:
        raise OSError(-value, os.strerror(-value))
    return value


def _read_size(stream: BinaryIO) -> int:
    size = _read_answer(stream)
    if not isinstance(size, int) or size < 0:
        raise OSError(errno.EPROTO, "the sandbox gave no proper size")
    return size


def _read_stamps(stream: BinaryIO) -> dict[str, Stamp]:
    try:
        listing = _STAMPS.validate_python(_read_answer(stream))
    except ValueError:
        raise OSError(errno.EPROTO, "the sandbox gave no proper listing") from None
    return {name: Stamp(*fields) for name, fields in listing.items()}


class ContainerFiles:
    def __init__(self, init: InitSocket) -> None:
        self._init = init

    @contextlib.contextmanager
    def _request(self, **request: Any) -> Iterator[tuple[socket.socket, Any]]:
        with self._init.dial(request) as connection:
            connection.settimeout(_FILE_SECONDS)
            with connection.makefile("rb") as stream:
                yield connection, stream

    def are_few(self) -> bool:
        return False

    def put(self, path: str, source: BinaryIO, mode: int) -> Stamp:
        with self._request(do="put", path=path, mode=mode) as (connection, stream):
            _read_answer(stream)
            # If pid 1 stops reading, its answer says why.
            with ignoring(ConnectionError, _log, "sending a file"), connection.makefile("wb") as sending:
                shutil.copyfileobj(source, sending, MIB)
            connection.shutdown(socket.SHUT_WR)
            stamps = _read_stamps(stream)
        if path not in stamps:
            raise OSError(errno.EPROTO, "the sandbox gave no proper answer")
        return stamps[path]

    def scan(self, folder: str, *, hidden: bool, since_ns: int = 0) -> dict[str, Stamp]:
        with self._request(do="scan", path=folder, hidden=hidden, since_ns=since_ns) as (_, stream):
            return _read_stamps(stream)

    def size(self, path: str) -> int:
        with self._request(do="size", path=path) as (_, stream):
            return _read_size(stream)

    def read(self, path: str, size: int) -> bytes:
        with self._request(do="read", path=path, size=size) as (_, stream):
            return bytes(stream.read(min(size, _read_size(stream))))
