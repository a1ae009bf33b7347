"""Messages between two processes of one machine. Both ends are this program's own, so they are pickles."""

from __future__ import annotations

import asyncio
import io
import logging
import pickle
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from kernelexec.common.sizes import KIB
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread

_log = logging.getLogger(__name__)
_HEADER_SIZE = 8
_PIECE_SIZE = 256 * KIB
_channels = BackgroundTasks()


class _Pieces(io.RawIOBase):
    """A pickle that is never joined. Large bytes go into it without a copy, and each piece is freed once read."""

    def __init__(self) -> None:
        self.size = 0
        self.pieces: deque[memoryview] = deque()

    def readable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.pieces.append(memoryview(data))
        self.size += len(data)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        piece = self.take(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def take(self, most: int) -> memoryview:
        piece = self.pieces.popleft() if self.pieces else memoryview(b"")
        if len(piece) > most:
            self.pieces.appendleft(piece[most:])
        return piece[:most]


class Channel:
    """What is sent in one turn of the loop goes as one batch. `on_message` is given None at the end."""

    def __init__(self, connection: socket.socket, on_message: Callable[[Any], None]) -> None:
        self._connection = connection
        self._on_message = on_message
        self._outbox: list[Any] = []
        self._has_mail = asyncio.Event()
        self._running = _channels.start(self._run())

    def send(self, message: Any) -> None:
        """On the channel's own loop."""
        if not self._running.done():
            self._outbox.append(message)
            self._has_mail.set()

    def close(self) -> None:
        with ignoring(OSError, _log, "closing a channel"):
            self._connection.shutdown(socket.SHUT_RDWR)

    async def _run(self) -> None:
        reader, writer = await asyncio.open_connection(sock=self._connection, limit=_PIECE_SIZE)
        writing = asyncio.create_task(self._write(writer))
        try:
            with ignoring(Exception, _log, "reading from a channel"):
                while True:
                    self._deliver(await _read_batch(reader))
        finally:
            writing.cancel()
            writer.transport.abort()
        self._on_message(None)

    def _deliver(self, batch: list[Any]) -> None:
        for message in batch:
            self._on_message(message)

    async def _write(self, writer: asyncio.StreamWriter) -> None:
        with ignoring(Exception, _log, "writing to a channel"):
            while True:
                await self._has_mail.wait()
                self._has_mail.clear()
                await _write_batch(writer, self._take_outbox())
        self.close()

    def _take_outbox(self) -> _Pieces:
        pickled = _Pieces()
        pickle.dump(self._outbox, pickled, pickle.HIGHEST_PROTOCOL)
        self._outbox = []
        return pickled


async def _write_batch(writer: asyncio.StreamWriter, pickled: _Pieces) -> None:
    writer.write(pickled.size.to_bytes(_HEADER_SIZE) + pickled.take(_PIECE_SIZE))
    while pickled.pieces:
        await writer.drain()
        writer.write(pickled.take(_PIECE_SIZE))


async def _read_batch(reader: asyncio.StreamReader) -> Any:
    size = int.from_bytes(await reader.readexactly(_HEADER_SIZE))
    if size <= _PIECE_SIZE:
        return pickle.loads(await reader.readexactly(size))
    pickled = _Pieces()
    while pickled.size < size:
        pickled.write(await reader.readexactly(min(_PIECE_SIZE, size - pickled.size)))
    return await in_thread(pickle.load, io.BufferedReader(pickled))  # The loop has deadlines to keep.
