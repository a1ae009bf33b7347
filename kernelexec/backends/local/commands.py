"""The commands of one session's sandbox."""

from __future__ import annotations

import asyncio
import contextlib
import secrets

from kernelexec.backends.commands import CommandOutput, Order, Started
from kernelexec.backends.local.claimed import ClaimedSandbox
from kernelexec.backends.local.command import Command
from kernelexec.errors import CapacityError, InputError
from kernelexec.sandbox.protocol import KILLED

_MOST_PROGRAMS = 128  # Each takes five of the host's descriptors.
_FILE_REQUESTS_AT_ONCE = 16  # Further ones wait.


class Commands:
    def __init__(self, sandbox: ClaimedSandbox) -> None:
        self._sandbox = sandbox
        self._running: dict[int, tuple[Command, contextlib.ExitStack]] = {}
        self._program_slots = asyncio.Semaphore(_MOST_PROGRAMS)
        self._file_slots = asyncio.Semaphore(_FILE_REQUESTS_AT_ONCE)
        sandbox.on_close.callback(self._drop_all)

    async def start(self, order: Order) -> Started:
        if not order.file_request and self._program_slots.locked():
            raise CapacityError(f"The sandbox has {_MOST_PROGRAMS} commands running, which is the most. End one.")
        slots = self._file_slots if order.file_request else self._program_slots
        setup = self._sandbox.services.kernel_setup
        fields = vars(order) | {"env": setup["variables"] | dict(order.env), "certificates": setup["certificates"]}
        with contextlib.ExitStack() as cleanup:
            await slots.acquire()
            cleanup.callback(slots.release)
            cleanup.enter_context(self._sandbox.growing())
            command = Command(await self._sandbox.start_command())
            cleanup.callback(command.close)
            number = secrets.randbits(62)  # So that none from before a parking is taken for it.
            started = Started(number, await command.begin(fields))
            self._sandbox.check_open()
            self._running[number] = (command, cleanup.pop_all())
        return started

    async def read(self, number: int) -> CommandOutput:
        if number not in self._running:
            return CommandOutput(exit_code=KILLED)
        output = await self._running[number][0].read()
        self._sandbox.check_open()
        if output.exit_code is not None:
            self._forget(number)
        return output

    async def write(self, number: int, data: bytes, *, is_last: bool) -> None:
        if number not in self._running:
            raise InputError("The command has ended.")
        await self._running[number][0].write(data, is_last=is_last)

    def signal(self, number: int, *, may_tidy_up: bool) -> None:
        if number in self._running:
            self._running[number][0].signal(may_tidy_up=may_tidy_up)

    def drop(self, number: int) -> None:
        self.signal(number, may_tidy_up=False)
        self._forget(number)

    def _forget(self, number: int) -> None:
        if number in self._running:
            self._running.pop(number)[1].close()

    def _drop_all(self) -> None:
        for number in list(self._running):
            self.drop(number)
