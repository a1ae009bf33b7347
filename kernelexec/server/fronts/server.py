"""The server of `kernelexec serve`. One loop could not answer the calls that keep a large machine busy."""

from __future__ import annotations

import asyncio
import functools
import gc
import logging
import math
import signal
import socket
import sys
import time
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.common.sizes import machine_cpus
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.telemetry import error_name, ignoring
from kernelexec.common.text import MAX_CODE_BYTES
from kernelexec.server.app import Application
from kernelexec.server.connections import ImpatientProtocol
from kernelexec.server.fronts.desk import Desk
from kernelexec.server.fronts.front import Briefing
from kernelexec.server.fronts.heads import CALL_PATHS
from kernelexec.server.fronts.link import FrontLink

_log = logging.getLogger(__name__)
BACKLOG = 2048
CALLS_A_SERVER = 300  # In a second. More would take a third of its time.
IDLE_SECONDS = 300
_CPUS_A_FRONT = 12  # That the quickest calls keep busy.
_COUNTING_SECONDS = 0.5
_RESTART_SECONDS = 10
_KEEP_ALIVE_SECONDS = 75
_LONGEST_FRAME = 5 * MAX_CODE_BYTES // 2  # It is read before anything can refuse it. JSON's escapes take room.
_DRAIN_MARGIN_SECONDS = 5  # On top of the longest cell that could be running.


def _fronts_for_machine() -> int:
    """A single one would be no quicker than the server."""
    count = math.ceil(machine_cpus() / _CPUS_A_FRONT) if sys.platform == "linux" else 0
    return count if count > 1 else 0


class _ServerProtocol(ImpatientProtocol):
    def __init__(self, server: Server, unparsed: bytes | None = None, **for_uvicorn: Any) -> None:
        """`unparsed` is what a front has read from the connection, if it comes from one."""
        super().__init__(**for_uvicorn)
        self._own_server = server
        self._unparsed = unparsed

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self._own_server.should_exit:
            transport.close()
        elif self._unparsed:
            self.data_received(self._unparsed)
        elif self._unparsed is not None:
            self.wait_as_after_an_answer()
        self._unparsed = None

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self.url in CALL_PATHS and self.cycle and self.cycle.scope is self.scope:
            self._own_server.calls += 1
            if self._own_server.has_fronts:  # The client's next connection is to one of them.
                self.close_after_answer()


class Server(uvicorn.Server):
    def __init__(
        self, box: AsyncInterpreter, app: Application, *, fronts: int | None, front_program: str, log_level: str
    ) -> None:
        """With `fronts` unset, they come and go with the rate of calls."""
        shared: dict[str, Any] = {
            "log_level": "warning",
            "access_log": False,  # Its paths would hold session ids. server/middleware.py logs each request.
            "backlog": BACKLOG,
            "timeout_keep_alive": _KEEP_ALIVE_SECONDS,
        }
        protocol: Any = functools.partial(_ServerProtocol, self)
        config = uvicorn.Config(
            app,
            http=protocol,
            ws=WebSocketsSansIOProtocol,
            ws_max_size=min(app.max_body, _LONGEST_FRAME),
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # A blocking client answers no ping between its cells.
            # A front has no such limit. When it is merely retired, its calls may still wait for their turns.
            timeout_graceful_shutdown=int(box.offer_now().settings.max_timeout) + _DRAIN_MARGIN_SECONDS,
            **shared,
        )
        super().__init__(config)
        self.calls = 0  # Since they were last counted.
        self._box = box
        self._app = app
        self._is_fixed = fronts is not None
        self._most = _fronts_for_machine() if fronts is None else fronts
        self._front_program = front_program
        self._briefing = Briefing([service.tenant for service in app.services], app.max_body, log_level, shared)
        self._fronts: set[FrontLink] = set()
        self._no_start_before = 0.0
        self._tasks = BackgroundTasks()
        self._tending: asyncio.Task[None] | None = None

    @property
    def has_fronts(self) -> bool:
        return any(front.is_accepting for front in self._fronts)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        (self._listener,) = sockets
        await super().startup([self._listener.dup()])  # A copy, as it is closed while the fronts accept.
        gc.freeze()  # What has been imported stays, and each full collection would go through it all.
        if self._most:
            self._desk = Desk(self._box, self._app)
            self._tending = self._tasks.start(self._tend())

    async def _tend(self) -> None:
        busy_at = -math.inf
        while True:
            counted_since, self.calls = time.monotonic(), 0
            if self._is_fixed or counted_since - busy_at < IDLE_SECONDS:
                self._fill_up()
            else:
                self._retire()
            with ignoring(OSError, _log, "listening again"):
                await self._accept_only_without_fronts()
            await asyncio.sleep(_COUNTING_SECONDS)
            if self.calls > CALLS_A_SERVER * (time.monotonic() - counted_since):
                busy_at = time.monotonic()

    def _fill_up(self) -> None:
        while sum(not front.is_stopping for front in self._fronts) < self._most:
            if time.monotonic() < self._no_start_before:
                return
            try:
                hooks = (self._adopt, self._note_answer)
                front = FrontLink(self._front_program, self._listener, self._desk, self._briefing, *hooks)
            except OSError as error:
                self._note_failure(error_name(error))
                return
            self._fronts.add(front)
            self._tasks.start(self._see_out(front))

    def _retire(self) -> None:
        for front in self._fronts:
            if not front.is_stopping:
                front.shutdown()

    async def _see_out(self, front: FrontLink) -> None:
        try:
            exit_code = await front.wait()
        finally:
            self._fronts.discard(front)
            self.server_state.connections.discard(front)
        if not front.is_stopping:
            self._note_failure(f"exit code {exit_code}")

    def _note_failure(self, reason: str) -> None:
        _log.warning("A front failed (%s). Another starts in %d s", reason, _RESTART_SECONDS)
        self._no_start_before = time.monotonic() + _RESTART_SECONDS

    async def _accept_only_without_fronts(self) -> None:
        if self.has_fronts and self.servers:
            self.servers.pop().close()
            _log.info("Fronts now take the calls")
        elif not self.has_fronts and not self.servers:
            loop = asyncio.get_running_loop()
            self.servers.append(await loop.create_server(self._protocol, sock=self._listener.dup(), backlog=BACKLOG))

    def _protocol(self, unparsed: bytes | None = None) -> _ServerProtocol:
        state = {"server_state": self.server_state, "app_state": self.lifespan.state}
        return _ServerProtocol(self, unparsed, config=self.config, **state)

    def _adopt(self, connection: socket.socket, unparsed: bytes) -> None:
        loop = asyncio.get_running_loop()
        self._tasks.start(loop.connect_accepted_socket(lambda: self._protocol(unparsed), connection))

    def _note_answer(self, status: int) -> None:
        self.calls += 1
        self._app.metrics.count_response(status)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """On a second Ctrl-C, uvicorn would abandon the requests and the application, with a traceback for each."""
        if sig == signal.SIGINT and self.should_exit:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A third kills the server.
            asyncio.get_running_loop().call_soon_threadsafe(self._drop_clients)
        else:
            super().handle_exit(sig, frame)

    def _drop_clients(self) -> None:
        """A client that goes takes its cell with it."""
        for front in self._fronts:
            front.kill()
        for connection in list(self.server_state.connections):
            if not isinstance(connection, FrontLink):
                connection.transport.abort()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._tending:
            self._tending.cancel()
        self._retire()
        await self._box.portal.call(self._box.keeper.begin_to_stop())
        # uvicorn then waits for each front as for a connection, before it closes the application.
        self.server_state.connections.update(self._fronts)  # type: ignore[arg-type]
        await super().shutdown(sockets)
        self._tasks.cancel()
