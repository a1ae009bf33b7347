"""A worker's own process: a local backend that obeys workers.py, and ends when that hangs up."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import sys
from typing import Any

from kernelexec.backends.local.backend import LocalBackend
from kernelexec.backends.local.channel import Channel
from kernelexec.backends.nodes.node import Node
from kernelexec.common.telemetry import error_name
from kernelexec.config import Settings
from kernelexec.errors import SandboxError
from kernelexec.sandbox.descriptors import own
from kernelexec.sandbox.limits.ledger import Ledger


class _Worker(logging.Handler):
    """It is the handler of its own log, whose records go to the interpreter's."""

    def __init__(self, connection: socket.socket, ledger: int) -> None:
        super().__init__()
        self._ledger = ledger
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._channel = Channel(connection, self._obey)

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(("log", record.name, record.levelno, record.getMessage()))

    def _obey(self, message: Any) -> None:
        match message:
            case None:
                os._exit(0)  # Its sandboxes end with it.
            case ("begin", settings, row, log_level):
                self._begin(settings, row, log_level)
            case ("ask", number, method, arguments):
                self._tasks[number] = asyncio.create_task(self._answer(number, method, arguments))
                self._tasks[number].add_done_callback(lambda _: self._tasks.pop(number))
            case ("cancel", number) if number in self._tasks:
                self._tasks[number].cancel()

    def _begin(self, settings: Settings, row: int, log_level: int) -> None:
        log = logging.getLogger("kernelexec")
        log.setLevel(log_level)
        log.addHandler(self)
        self._node = Node(LocalBackend(settings, Ledger.joined(self._ledger, row)))

    async def _answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            value = await getattr(self._node, method)(*arguments)
        except Exception as error:  # The interpreter is waiting for an answer.
            value = SandboxError(f"A worker process failed ({error_name(error)}). The cell may have run.")
        self._channel.send(("answer", number, value))


async def _serve(connection: int, ledger: int) -> None:
    for descriptor in (connection, ledger):
        os.set_inheritable(descriptor, False)
    _Worker(own(socket.socket(fileno=connection)), ledger)
    await asyncio.Event().wait()


def main() -> None:
    asyncio.run(_serve(*map(int, sys.argv[1:3])))
