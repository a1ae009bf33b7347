"""Gives one tenant's programs their turns."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from kernelexec.api.read_ahead import cells_at_once
from kernelexec.errors import CapacityError
from kernelexec.server.fusion import running
from kernelexec.server.fusion.models import RunCode, RunJupyter
from kernelexec.server.fusion.running import Reply
from kernelexec.server.fusion.waiting_line import Ticket, WaitingLine
from kernelexec.server.service import Service

_T = TypeVar("_T")
_RETRY_SECONDS = 0.1
_WIDTH_SECONDS = 10  # A cluster's pool grows and shrinks.


class Grader:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._line = WaitingLine()
        self._width_is_due_at = 0.0

    async def run_code(self, ticket: Ticket, body: RunCode) -> Reply:
        return await self.in_turn(ticket, lambda: running.run_code(self.service, body))

    async def run_jupyter(self, ticket: Ticket, body: RunJupyter) -> Reply:
        return await self.in_turn(ticket, lambda: running.run_jupyter(self.service, body))

    async def in_turn(self, ticket: Ticket, run: Callable[[], Awaitable[_T]]) -> _T:
        arrived = asyncio.get_running_loop().time()
        if arrived > self._width_is_due_at:
            self._width_is_due_at = arrived + _WIDTH_SECONDS
            self._line.width = cells_at_once((await self.service.box.offer()).settings.concurrency or 1)
        async with self._line.turn(ticket):
            try:
                async with asyncio.timeout_at(ticket.longest_answer and arrived + ticket.longest_answer):
                    return await _once_there_is_room(run, arrived + ticket.patience)
            except TimeoutError:
                raise CapacityError("The server was too busy to finish the program in time.") from None


async def _once_there_is_room(run: Callable[[], Awaitable[_T]], latest_start: float) -> _T:
    while True:
        try:
            return await run()
        except CapacityError as error:  # Other clients have filled the pool, or the memory.
            if isinstance(error, running.StoppedError) or asyncio.get_running_loop().time() > latest_start:
                raise
        await asyncio.sleep(_RETRY_SECONDS)
