"""Messages between an interpreter and one of its workers. Both ends are this program's own, so they are pickles."""

from __future__ import annotations

import asyncio
import io
import logging
import os
import pickle
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any, BinaryIO

from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import call_on
from kernelexec.sandbox.descriptors import own

_log = logging.getLogger(__name__)


class Channel:
    """Threads read and write, so that a large message never holds up the loop. None stands for the end."""

    def __init__(self, connection: socket.socket, on_message: Callable[[Any], None]) -> None:
        connection.setblocking(True)
        self._connection = connection
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for work, mode in ((self._read, "r"), (self._write, "w")):
            file = own(io.FileIO(os.dup(connection.fileno()), mode))
            threading.Thread(target=work, args=(file,), name="kernelexec-channel", daemon=True).start()

    def send(self, message: Any) -> None:
        self._outbox.put(message)

    def _read(self, file: io.FileIO) -> None:
        try:
            with ignoring(Exception, _log, "reading from a worker's channel"), io.BufferedReader(file) as reader:
                while True:
                    call_on(self._loop, self._on_message, pickle.load(reader))
        finally:
            call_on(self._loop, self._end)

    def _write(self, file: io.FileIO) -> None:
        try:
            with ignoring(Exception, _log, "writing to a worker's channel"), io.BufferedWriter(file) as writer:
                while self._write_next(writer):
                    writer.flush()
        finally:
            call_on(self._loop, self.close)

    def _write_next(self, writer: BinaryIO) -> bool:
        """In a call of its own, so that the last message is not held while the next is awaited."""
        message = self._outbox.get()
        if message is not None:
            pickle.dump(message, writer, pickle.HIGHEST_PROTOCOL)
        return message is not None

    def _end(self) -> None:
        self.close()
        self._on_message(None)

    def close(self) -> None:
        if self._connection.fileno() >= 0:
            self._outbox.put(None)
            with ignoring(OSError, _log, "closing a worker's channel"), self._connection:
                self._connection.shutdown(socket.SHUT_RDWR)
