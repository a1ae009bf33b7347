"""The server's side of one front."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Any, cast

from kernelexec.backends.nodes.asking import Answerer
from kernelexec.backends.nodes.channel import Channel
from kernelexec.backends.nodes.child import start_child
from kernelexec.backends.nodes.node import Node
from kernelexec.backends.protocol import SessionBackend
from kernelexec.common.telemetry import error_name
from kernelexec.common.threads import background_loop, call_on, in_thread
from kernelexec.errors import KernelExecError
from kernelexec.sandbox.descriptors import socket_pair
from kernelexec.server.fronts.desk import Desk
from kernelexec.server.fronts.front import Briefing
from kernelexec.server.fronts.passage import receive_connection

_log = logging.getLogger(__name__)


def _failure(name: str) -> KernelExecError:
    _log.error("A front's call failed with %s", name)
    return KernelExecError("The server failed. The cell may have run.")


class _DeskNode(Node):
    def __init__(self, desk: Desk, briefing: Briefing) -> None:
        super().__init__(cast(SessionBackend, desk))
        self._briefing = briefing

    async def briefing(self) -> Briefing:
        return self._briefing


class FrontLink:
    """It is used on the server's loop. Its channel is on the core loop, so that no call changes threads."""

    def __init__(
        self,
        program: str,
        listener: socket.socket,
        desk: Desk,
        briefing: Briefing,
        on_connection: Callable[[socket.socket, bytes], None],
        on_answer: Callable[[int], None],
    ) -> None:
        self.has_started = False
        self.is_stopping = False
        self._on_connection = on_connection
        self._on_answer = on_answer
        self._loop = asyncio.get_running_loop()
        self._passage, far_end = socket_pair()
        self._hung_up = asyncio.Event()
        with far_end:
            self._process, connection = start_child(program, listener.fileno(), far_end.fileno())
        self._loop.add_reader(self._passage.fileno(), self._take_connection)
        call_on(background_loop(), self._open, connection, _DeskNode(desk, briefing))

    def _open(self, connection: socket.socket, node: Node) -> None:
        self._channel = Channel(connection, self._obey)
        self._answerer = Answerer(node, self._channel.send, _failure)

    def _obey(self, message: Any) -> None:
        match message:
            case ("ask", number, method, arguments):
                self._answerer.start(number, method, arguments)
            case ("answered", status):
                self._on_answer(status)
            case ("cancel", number):
                self._answerer.cancel(number)
            case ("ready",):
                self.has_started = True
            case None:  # Its clients have lost their connections.
                self._answerer.cancel_all()

    def _take_connection(self) -> None:
        try:
            self._on_connection(*receive_connection(self._passage))
        except EOFError:
            self._loop.remove_reader(self._passage.fileno())
            self._passage.close()
            self._hung_up.set()
        except OSError as error:
            _log.warning("A connection could not be taken from a front: %s", error_name(error))

    @property
    def is_accepting(self) -> bool:
        return self.has_started and not (self.is_stopping or self._hung_up.is_set())

    def shutdown(self) -> None:
        """It answers the calls that it has, and ends."""
        self.is_stopping = True
        call_on(background_loop(), lambda: self._channel.send(("stop",)))

    def kill(self) -> None:
        """Its clients lose their connections, and their cells are cancelled."""
        self.is_stopping = True
        self._process.kill()

    async def wait(self) -> int:
        """For its exit code. Cancelling this kills it."""
        try:
            await self._hung_up.wait()
        except asyncio.CancelledError:
            self.kill()
            raise
        return await in_thread(self._process.wait)
