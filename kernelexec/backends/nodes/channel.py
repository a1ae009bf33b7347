"""Messages between two processes of one machine. Both ends are this program's own, so they are pickles.

The loop itself sends and reads a small batch. A thread takes what would make it wait, as it has deadlines to keep.
"""

from __future__ import annotations

import asyncio
import io
import logging
import os
import pickle
import socket
from collections.abc import Callable
from typing import Any

from kernelexec.common.sizes import KIB
from kernelexec.common.telemetry import error_name, ignoring
from kernelexec.common.threads import in_thread
from kernelexec.sandbox.descriptors import own

_log = logging.getLogger(__name__)
_HEADER_SIZE = 8  # It has the size of the batch that follows.
_SMALL_BATCH = 64 * KIB


class _Pieces(list[bytes]):
    """A file for a pickle. Large bytes go into it without a copy."""

    write = list.append


class _RestOfBatch(io.RawIOBase):
    """A file with the bytes that have come, and then so many more from the connection."""

    def __init__(self, start: bytes, connection: io.FileIO, more: int) -> None:
        self._start = io.BytesIO(start)
        self._connection = connection
        self._more = more

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._start.readinto(buffer)
        if not size and self._more:
            size = self._connection.readinto(memoryview(buffer)[: self._more])
            self._more -= size
        return size


class Channel:
    """What is sent in one turn of the loop goes as one batch. `on_message` is given None at the end."""

    def __init__(self, connection: socket.socket, on_message: Callable[[Any], None]) -> None:
        connection.setblocking(True)  # For the threads.
        self._connection = connection
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._inbox = bytearray()
        self._outbox: list[Any] = []
        self._is_writing = False
        self._is_closed = False
        self._loop.add_reader(connection.fileno(), self._step, self._read)

    def send(self, message: Any) -> None:
        """On the channel's own loop."""
        if self._is_closed:
            return
        self._outbox.append(message)
        if not self._is_writing:
            self._is_writing = True
            self._loop.call_soon(self._step, self._write)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._loop.remove_reader(self._connection.fileno())
        with ignoring(OSError, _log, "closing a channel"), self._connection:
            self._connection.shutdown(socket.SHUT_RDWR)  # This ends any thread's work too.
        self._loop.call_soon(self._on_message, None)

    def _step(self, step: Callable[[], None]) -> None:
        """After any failure, the two ends would be out of step."""
        try:
            if not self._is_closed:
                step()
        except Exception as error:
            _log.debug("A channel ended with %s", error_name(error))
            self.close()

    def _in_thread(self, work: Callable[[io.FileIO], Any], then: Callable[[Any], None]) -> None:
        """`work` has a descriptor of its own, as the channel's may be closed meanwhile."""
        file = own(io.FileIO(os.dup(self._connection.fileno()), "r+"))

        def finish(done: asyncio.Future[Any]) -> None:
            file.close()
            done.exception()  # Or asyncio would log it, if the channel has been closed.
            self._step(lambda: then(done.result()))

        in_thread(work, file).add_done_callback(finish)

    def _write(self) -> None:
        if not self._outbox:
            self._is_writing = False
            return
        pieces = _Pieces()
        pickle.dump(self._outbox, pieces, pickle.HIGHEST_PROTOCOL)
        self._outbox = []
        pieces[0] = sum(map(len, pieces)).to_bytes(_HEADER_SIZE) + pieces[0]
        try:
            sent = self._connection.send(pieces[0], socket.MSG_DONTWAIT)
        except BlockingIOError:
            sent = 0
        pieces[0] = pieces[0][sent:]
        if any(pieces):
            self._in_thread(lambda file: _write_all(file, pieces), lambda _: self._write())
        else:
            self._is_writing = False

    def _read(self) -> None:
        try:
            data = self._connection.recv(_SMALL_BATCH, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        if not data:
            raise EOFError
        self._inbox += data
        while len(self._inbox) >= _HEADER_SIZE and not self._is_closed:
            end = _HEADER_SIZE + int.from_bytes(self._inbox[:_HEADER_SIZE])
            if end > len(self._inbox):
                if end > _SMALL_BATCH:
                    self._read_large_batch(end - len(self._inbox))
                return
            batch = pickle.loads(self._inbox[_HEADER_SIZE:end])
            del self._inbox[:end]
            self._deliver(batch)

    def _read_large_batch(self, more: int) -> None:
        start = bytes(self._inbox[_HEADER_SIZE:])
        self._inbox.clear()
        self._loop.remove_reader(self._connection.fileno())

        def go_on(batch: list[Any]) -> None:
            self._loop.add_reader(self._connection.fileno(), self._step, self._read)
            self._deliver(batch)

        self._in_thread(lambda file: pickle.load(io.BufferedReader(_RestOfBatch(start, file, more))), go_on)

    def _deliver(self, batch: list[Any]) -> None:
        for message in batch:
            self._on_message(message)


def _write_all(file: io.FileIO, pieces: list[bytes]) -> None:
    with io.BufferedWriter(file) as writer:
        writer.writelines(pieces)
