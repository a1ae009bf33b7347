"""The host's side of guest/agent.py. Its answers are a cell's word, and are checked and bounded as such."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import io
import json
import os
import shutil
import socket
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import NonNegativeInt, TypeAdapter

from .descriptors import own, pinned
from .runtime import Stamp

_PATIENCE = 30
_LONGEST_LISTING = 64 * 2**20
_STAMPS = TypeAdapter(dict[str, tuple[NonNegativeInt, int, int, int, bool]])


class Door:
    """The agent's socket, held by descriptor. Its folder is removed, so a cell can neither swap it nor write there."""

    def __init__(self, path: Path) -> None:
        self._held: io.FileIO = pinned(os.open(path, os.O_PATH | os.O_NOFOLLOW))
        if not stat.S_ISSOCK(os.fstat(self._held.fileno()).st_mode):
            raise OSError(errno.ENOTSOCK, "the agent's socket is not a socket")

    def dial(self, request: dict[str, Any]) -> socket.socket:
        """This blocks only if the agent has stopped reading, and then not for long."""
        if self._held.closed:
            raise ConnectionResetError("the sandbox is closed")
        connection = own(socket.socket(socket.AF_UNIX))
        try:
            connection.connect(f"/proc/self/fd/{self._held.fileno()}")
            connection.settimeout(1)
            connection.sendall(
                json.dumps(request, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
            )
        except OSError:
            connection.close()
            raise
        return own(connection)

    async def ask(self, request: dict[str, Any]) -> socket.socket:
        """A connection, once the agent has said that it is ready for use."""
        connection = self.dial(request)
        try:
            if await asyncio.get_running_loop().sock_recv(connection, 1) != b"\n":
                raise ConnectionResetError("the sandbox's agent hung up")
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        self._held.close()


def _answer(stream: BinaryIO) -> Any:
    try:
        value = json.loads(stream.readline(_LONGEST_LISTING))
    except (ValueError, RecursionError):
        raise OSError(errno.EPROTO, "the sandbox gave no proper answer") from None
    if isinstance(value, int) and -200 < value < 0:
        raise OSError(-value, os.strerror(-value))
    return value


def _stamps(stream: BinaryIO) -> dict[str, Stamp]:
    try:
        return {name: Stamp(*stamp) for name, stamp in _STAMPS.validate_python(_answer(stream)).items()}
    except ValueError:
        raise OSError(errno.EPROTO, "the sandbox gave no proper listing") from None


class AgentFiles:
    def __init__(self, door: Door) -> None:
        self._door = door

    @contextlib.contextmanager
    def _request(self, **request: Any) -> Iterator[tuple[socket.socket, Any]]:
        with self._door.dial(request) as connection:
            connection.settimeout(_PATIENCE)
            with connection.makefile("rb") as stream:
                yield connection, stream

    def are_few(self) -> bool:
        return False

    def put(self, path: str, source: BinaryIO, mode: int) -> Stamp:
        with self._request(do="put", path=path, mode=mode) as (connection, stream):
            _answer(stream)
            # If the agent stops reading, its answer says why.
            with contextlib.suppress(ConnectionError), connection.makefile("wb") as upward:
                shutil.copyfileobj(source, upward, 1 << 20)
            connection.shutdown(socket.SHUT_WR)
            return _stamps(stream).get("", Stamp(0, 0, 0, 0))

    def scan(self, folder: str, *, hidden: bool) -> dict[str, Stamp]:
        with self._request(do="scan", path=folder, hidden=hidden) as (_, stream):
            return _stamps(stream)

    def size(self, path: str) -> int:
        with self._request(do="size", path=path) as (_, stream):
            return size if isinstance(size := _answer(stream), int) else 0

    def read(self, path: str, size: int) -> bytes:
        with self._request(do="read", path=path, size=size) as (_, stream):
            whole = _answer(stream)
            return bytes(stream.read(min(size, whole) if isinstance(whole, int) and whole >= 0 else 0))
