"""A front's own process. It accepts connections at the server's port, and passes on all but calls."""

from __future__ import annotations

import asyncio
import functools
import gc
import socket
from dataclasses import dataclass
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.portal import CoreTask
from kernelexec.backends.nodes.member import Member
from kernelexec.common.threads import background_loop, call_on
from kernelexec.server import call_routes
from kernelexec.server.app import new_fastapi
from kernelexec.server.fronts.connection import FrontProtocol
from kernelexec.server.fronts.remote import FrontBackend, FrontGrader, FrontKeeper, ServerLink
from kernelexec.server.fusion.protocol import FusionProtocol
from kernelexec.server.metrics import Metrics
from kernelexec.server.middleware import RequestGuard
from kernelexec.server.native import NativeProtocol
from kernelexec.server.service import Service
from kernelexec.server.tenants import Tenant
from kernelexec.server.wire_protocol import Tokens

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Briefing:
    """What the server tells a new front."""

    tenants: list[Tenant]
    max_body: int
    log_level: str
    for_uvicorn: dict[str, Any]


def _service_for(tenant: Tenant, server: Member) -> Service:
    """The tools and the metrics that count are the server's."""
    box = AsyncInterpreter.over(lambda: FrontKeeper(FrontBackend(server, tenant.name)))
    return Service(box, tenant, Metrics(), state_dir=None, tools=None, extra_packages=(), idle_seconds=0)


def _calls_app() -> FastAPI:
    app = new_fastapi()
    app.include_router(call_routes.router)
    return app


class Front:
    def __init__(self, connection: socket.socket) -> None:
        """This blocks until the server has briefed it."""
        self._must_stop = False
        self.briefing = CoreTask(self._connect(connection)).future.result()

    async def _connect(self, connection: socket.socket) -> Briefing:
        self._link = ServerLink(connection, on_stop=self._stop)
        briefing: Briefing = await self._link.ask("briefing")
        return briefing

    def _stop(self) -> None:
        self._must_stop = True

    def _tell(self, *message: Any) -> None:
        call_on(background_loop(), self._link.channel.send, message)

    def _app(self) -> ASGIApp:
        server = Member(self._link)
        tokens = Tokens([_service_for(tenant, server) for tenant in self.briefing.tenants])
        graders = {service: FrontGrader(service) for service in tokens.services}
        protocols = [FusionProtocol(tokens, graders), NativeProtocol(tokens, _calls_app())]
        return RequestGuard(protocols, self.briefing.max_body, functools.partial(self._tell, "answered"))

    def serve(self, listener: socket.socket, passage: socket.socket) -> None:
        """Return once the server has said to stop, and the calls under way have been answered."""
        protocol: Any = functools.partial(FrontProtocol, passage)
        config = uvicorn.Config(self._app(), http=protocol, ws="none", lifespan="off", **self.briefing.for_uvicorn)
        gc.freeze()
        asyncio.run(self._serve(uvicorn.Server(config), listener))

    async def _serve(self, server: uvicorn.Server, listener: socket.socket) -> None:
        serving = asyncio.create_task(server.serve([listener]))
        self._tell("ready")
        while not (self._must_stop or serving.done()):
            await asyncio.wait([serving], timeout=_POLL_SECONDS)
        server.should_exit = True
        await serving
