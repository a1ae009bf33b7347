"""The server as a front sees it: a backend that makes calls, and nothing else."""

from __future__ import annotations

import contextvars
import os
import socket
from collections.abc import Callable
from typing import Any, Self

from kernelexec.api.keeping.base import Keeper, Policy
from kernelexec.backends.nodes.channel_link import ChannelLink
from kernelexec.backends.nodes.member import Member
from kernelexec.backends.protocol import Offer, SandboxRequest
from kernelexec.errors import KernelExecError, RemoteError
from kernelexec.execution.source import Source
from kernelexec.result import Listener, Result
from kernelexec.server.fusion import running
from kernelexec.server.fusion.files import need_session
from kernelexec.server.fusion.grader import Grader
from kernelexec.server.fusion.models import RunCode
from kernelexec.server.fusion.running import Reply
from kernelexec.server.fusion.waiting_line import Ticket

# Of the grader's request that is being answered. It goes along with the call, to the server's waiting line.
_ticket: contextvars.ContextVar[Ticket | None] = contextvars.ContextVar("ticket", default=None)


class ServerLink(ChannelLink):
    """On the core loop."""

    title = "The server"
    failure: type[KernelExecError] = RemoteError

    def __init__(self, connection: socket.socket, on_stop: Callable[[], None]) -> None:
        super().__init__(connection)
        self._on_stop = on_stop

    def _hear_news(self, message: Any) -> None:
        if message == ("stop",):
            self._on_stop()

    def kill(self) -> None:
        """Without the server, a front would only keep its port from the next."""
        os._exit(0)


class FrontBackend:
    """One tenant's."""

    def __init__(self, server: Member, tenant: str) -> None:
        self._server = server
        self._tenant = tenant

    async def invoke(self, method: str, **arguments: Any) -> Any:
        return await self._server.invoke(None, method, tenant=self._tenant, **arguments)

    async def call(self, source: Source, request: SandboxRequest, listener: Listener | None) -> Result:
        arguments = {"ticket": _ticket.get(), "source": source, "request": request, "listener": listener}
        result: Result = await self.invoke("call", **arguments)
        return result

    async def offer(self, request: SandboxRequest) -> Offer:
        offer: Offer = await self._server.invoke(None, "offer", request=request)
        return offer

    async def image_record(self, image_id: str) -> dict[str, Any] | None:
        record: dict[str, Any] | None = await self._server.invoke(None, "image_record", image_id=image_id)
        return record

    def check(self, request: SandboxRequest) -> None:
        """The server checks each call."""

    async def warm(self, code: str, request: SandboxRequest) -> None:
        raise NotImplementedError

    async def trouble(self) -> str | None:
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError


class FrontKeeper(Keeper):
    backend: FrontBackend

    def share(self, own_settings: dict[str, Any], policy: Policy) -> Self:
        """The server holds the tenant to its quotas."""
        return self

    async def close(self) -> None:
        """It owns nothing."""


class FrontGrader(Grader):
    async def run_code(self, ticket: Ticket, body: RunCode) -> Reply:
        box = self.service.box
        if need_session(body):
            assert isinstance(box.keeper, FrontKeeper)
            reply: Reply = await box.portal.call(box.keeper.backend.invoke("run_code", ticket=ticket, body=body))
            return reply
        _ticket.set(ticket)
        return await running.run_code(self.service, body)
