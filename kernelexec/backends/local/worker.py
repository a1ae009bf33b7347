"""A worker's own process: a local backend that obeys workers.py, and ends when that hangs up."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from typing import Any

from kernelexec.backends.local.backend import LocalBackend
from kernelexec.backends.nodes.asking import Answerer
from kernelexec.backends.nodes.channel import Channel
from kernelexec.backends.nodes.child import from_parent
from kernelexec.backends.nodes.node import Node
from kernelexec.common.threads import call_on
from kernelexec.config import Settings
from kernelexec.errors import SandboxError
from kernelexec.sandbox.limits.ledger import Ledger


def _failure(name: str) -> SandboxError:
    return SandboxError(f"A worker process failed ({name}). The cell may have run.")


class _Worker(logging.Handler):
    """It is the handler of its own log, whose records go to the interpreter's."""

    def __init__(self, connection: socket.socket, ledger: int) -> None:
        super().__init__()
        self._ledger = ledger
        self._loop = asyncio.get_running_loop()
        self._channel = Channel(connection, self._obey)

    def emit(self, record: logging.LogRecord) -> None:
        message = ("log", record.name, record.levelno, record.getMessage())
        call_on(self._loop, self._channel.send, message)

    def _obey(self, message: Any) -> None:
        match message:
            case None:
                os._exit(0)  # Its sandboxes end with it.
            case ("ask", number, method, arguments):
                self._answerer.start(number, method, arguments)
            case ("cancel", number):
                self._answerer.cancel(number)
            case ("begin", settings, row, log_level):
                self._begin(settings, row, log_level)

    def _begin(self, settings: Settings, row: int, log_level: int) -> None:
        log = logging.getLogger("kernelexec")
        log.setLevel(log_level)
        log.addHandler(self)
        node = Node(LocalBackend(settings, Ledger.joined(self._ledger, row)))
        self._answerer = Answerer(node, self._send_after_log, _failure)

    def _send_after_log(self, message: Any) -> None:
        self._loop.call_soon(self._channel.send, message)


async def _serve() -> None:
    connection, (ledger,) = from_parent()
    _Worker(connection, ledger)
    await asyncio.Event().wait()


def main() -> None:
    asyncio.run(_serve())
