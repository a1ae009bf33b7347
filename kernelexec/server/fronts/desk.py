"""What the server does for its fronts, on the core loop. So quotas, tools and metrics are the server's own."""

from __future__ import annotations

import asyncio
import copy
from dataclasses import replace
from typing import Any

from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.records import image_record_of
from kernelexec.backends.protocol import Offer, SandboxRequest
from kernelexec.common.telemetry import span
from kernelexec.execution.source import Source
from kernelexec.execution.toolbox import Toolbox
from kernelexec.result import Listener, Result
from kernelexec.server.app import Application
from kernelexec.server.fusion import running
from kernelexec.server.fusion.models import RunCode
from kernelexec.server.fusion.running import Reply
from kernelexec.server.fusion.waiting_line import Ticket
from kernelexec.server.service import Service


class Desk:
    """It stands where a node has its backend. A front has checked the token, and names the tenant."""

    def __init__(self, box: AsyncInterpreter, app: Application) -> None:
        """On the server's loop."""
        self._keeper = box.keeper
        self._loop = asyncio.get_running_loop()
        self._services = {service.tenant.name: service for service in app.services}
        self._graders = app.graders
        tools = app.services[0].own_options["tools"]
        self._toolbox = Toolbox(tools, None) if tools else None
        if self._toolbox:
            self._toolbox.loop = self._loop

    async def offer(self, request: SandboxRequest) -> Offer:
        return await self._keeper.offer(request)

    async def image_record(self, image_id: str) -> dict[str, Any] | None:
        return await image_record_of(image_id, self._keeper.backend)

    async def call(
        self, tenant: str, ticket: Ticket | None, source: Source, request: SandboxRequest, listener: Listener | None
    ) -> Result:
        """With a `ticket`, it is a grader's."""
        service = self._services[tenant]
        if self._toolbox:  # A copy, as a worker's loan of a toolbox lasts for as long as the object.
            request = replace(request, toolbox=copy.copy(self._toolbox))

        async def run() -> Result:
            return await service.metrics.watch(_run(service, source, request, listener))

        if ticket is None:
            return await run()

        async def run_for_grader() -> Result:
            return running.unless_stopped(await run())

        return await self._graders[service].in_turn(ticket, run_for_grader)

    async def run_code(self, tenant: str, ticket: Ticket, body: RunCode) -> Reply:
        """For one that needs a session. It runs on the server's loop, as any other use of one does."""
        work = self._graders[self._services[tenant]].run_code(ticket, body)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))


async def _run(service: Service, source: Source, request: SandboxRequest, listener: Listener | None) -> Result:
    keeper = service.box.keeper
    async with keeper.turn():
        with span("call"):
            return await keeper.backend.call(source, request, listener)
