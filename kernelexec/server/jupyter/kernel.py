"""One kernel: it takes its clients' requests in order, and tells them what comes of each."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import logging
import uuid
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelexec.api import jupyter_messages
from kernelexec.api.jupyter_messages import Content
from kernelexec.common.json_cost import cost_of
from kernelexec.common.sizes import MIB, size_text
from kernelexec.common.telemetry import error_name
from kernelexec.errors import CapacityError, KernelExecError
from kernelexec.server.bodies import SMALL_BODY
from kernelexec.server.jupyter.clients import Clients
from kernelexec.server.jupyter.frames import ClientMessage
from kernelexec.server.jupyter.requests import PROTOCOL_VERSION, Answerer, KernelRecord
from kernelexec.server.request_memory import spare_memory
from kernelexec.server.service import Service

_log = logging.getLogger(__name__)
_MOST_WAITING = 2000  # More than the cells of a notebook that is run whole.
_MOST_WAITING_BYTES = 64 * MIB


class _Request(NamedTuple):
    message: ClientMessage
    session_id: str  # Of the client that sent it.
    size: int  # In memory.
    is_aborted: bool = False


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


class Kernel:
    def __init__(self, service: Service, record: KernelRecord) -> None:
        self.record = record
        self.clients = Clients()
        self._answerer = Answerer(service, record)
        self._waiting: deque[_Request] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._state = "idle"
        self._last_activity = _now()
        self._is_held = False

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.record.id,
            "name": self.record.name,
            "last_activity": self._last_activity,
            "execution_state": self._state,
            "connections": len(self.clients),
        }

    async def take(self, message: ClientMessage, session_id: str) -> None:
        request = _Request(message, session_id, cost_of([message.header, message.content]))
        if not message.kind.endswith("_request"):
            await self._refuse_comm(message)
        elif message.channel == "control" and message.kind != "execute_request":
            await self._answer(request)
        else:
            await self._add_to_line(request)

    async def _add_to_line(self, request: _Request) -> None:
        try:
            self._check_room(request)
        except CapacityError as refusal:
            await self._reply(request, {"status": "error", **jupyter_messages.failure_from(refusal)}, _now())
            return
        self._waiting.append(request)
        self._start_working()

    def _check_room(self, request: _Request) -> None:
        waiting_bytes = sum(waiting.size for waiting in self._waiting)
        if len(self._waiting) >= _MOST_WAITING or waiting_bytes >= _MOST_WAITING_BYTES:
            raise CapacityError(
                f"{len(self._waiting):,} requests are waiting for this kernel already. "
                f"The limit is {_MOST_WAITING:,}, or {size_text(_MOST_WAITING_BYTES)} of them."
            )
        if request.size > SMALL_BODY and request.size > spare_memory():
            raise CapacityError("The server has no memory for this request. Nothing ran. Try again later.")

    def _start_working(self) -> None:
        if not self._is_held and (self._worker is None or self._worker.done()):
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._waiting:
            self._state = "busy"
            try:
                await self._answer(self._waiting.popleft())
            finally:
                self._state = "idle"

    async def _answer(self, request: _Request) -> None:
        message = request.message
        started = _now()

        async def publish(kind: str, content: Content) -> None:
            await self._publish(kind, content, message.header)

        await publish("status", {"execution_state": "busy"})
        try:
            reply = {"status": "aborted"} if request.is_aborted else await self._answerer.answer(message, publish)
        except Exception as error:  # The client is waiting for a reply.
            if not isinstance(error, KernelExecError):
                _log.error("A Jupyter request failed with %s", error_name(error))
            reply = {"status": "error", **jupyter_messages.failure_from(error)}
        if message.kind == "execute_request" and reply["status"] == "error" and _stops_on_error(message.content):
            self._abort_waiting_cells()
        await self._reply(request, reply, started)
        await publish("status", {"execution_state": "idle"})

    def _abort_waiting_cells(self) -> None:
        self._waiting = deque(
            request._replace(is_aborted=request.message.kind == "execute_request") for request in self._waiting
        )

    async def _refuse_comm(self, message: ClientMessage) -> None:
        """As a kernel that has no target of that name does."""
        await self._publish("status", {"execution_state": "busy"}, message.header)
        if message.kind == "comm_open":
            await self._publish("comm_close", {"comm_id": message.content.get("comm_id"), "data": {}}, message.header)
        await self._publish("status", {"execution_state": "idle"}, message.header)

    def _message(self, channel: str, kind: str, content: Content, parent: dict[str, Any]) -> dict[str, Any]:
        self._last_activity = _now()
        names = {"msg_id": str(uuid.uuid4()), "msg_type": kind}  # Some clients read these only outside the header.
        sender = {"username": "user", "session": self.record.id, "version": PROTOCOL_VERSION}
        header = {**names, **sender, "date": self._last_activity}
        parts = {"header": header, "parent_header": parent, "metadata": {}, "content": content, "buffers": []}
        return {**names, **parts, "channel": channel}

    async def _publish(self, kind: str, content: Content, parent: dict[str, Any]) -> None:
        await self.clients.send(self._message("iopub", kind, content, parent))

    async def _reply(self, request: _Request, content: Content, started: str) -> None:
        asked = request.message
        reply = self._message(asked.channel, f"{asked.kind.removesuffix('_request')}_reply", content, asked.header)
        if asked.kind == "execute_request":
            reply["metadata"] = {"started": started, "status": content["status"]}
        await self.clients.send(reply, request.session_id)

    async def announce(self, state: str) -> None:
        await self._publish("status", {"execution_state": state}, {})

    def stop_working(self) -> None:
        """What was asked so far gets no reply, as when a stock kernel is killed."""
        self._waiting.clear()
        if self._worker:
            self._worker.cancel()
            self._worker = None

    @contextlib.contextmanager
    def holding_requests(self) -> Iterator[None]:
        """Those that come meanwhile wait."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            self._start_working()


def _stops_on_error(content: Content) -> bool:
    return bool(content.get("stop_on_error", True)) and not content.get("silent")
