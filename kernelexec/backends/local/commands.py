"""The commands of one session's sandbox."""

from __future__ import annotations

import asyncio
import contextlib
import secrets

from kernelexec.backends.commands import CommandOutput, Order, Started
from kernelexec.backends.local.claimed import ClaimedSandbox
from kernelexec.backends.local.command import Command
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.errors import CapacityError, InputError
from kernelexec.sandbox.protocol import KILLED

_MOST_COMMANDS = 128  # Each takes five of the host's descriptors.


class Commands:
    def __init__(self, sandbox: ClaimedSandbox) -> None:
        self._sandbox = sandbox
        self._running: dict[int, tuple[Command, contextlib.ExitStack]] = {}
        self._count = 0  # With those that are starting, and those that have left a child behind.
        self._ended = BackgroundTasks()
        sandbox.on_close.callback(self._close)

    async def start(self, order: Order) -> Started:
        if self._count >= _MOST_COMMANDS:
            raise CapacityError(f"The sandbox has {_MOST_COMMANDS} commands running, which is the most. End one.")
        setup = self._sandbox.services.kernel_setup
        fields = vars(order) | {"env": setup["variables"] | dict(order.env), "certificates": setup["certificates"]}
        with contextlib.ExitStack() as cleanup:
            self._count += 1
            cleanup.callback(self._count_one_less)
            cleanup.enter_context(self._sandbox.growing())
            command = Command(await self._sandbox.start_command())
            cleanup.callback(command.close)
            number = secrets.randbits(62)  # So that none from before a parking is taken for it.
            started = Started(number, await command.begin(fields))
            self._sandbox.check_open()
            self._running[started.number] = (command, cleanup.pop_all())
        return started

    def _count_one_less(self) -> None:
        self._count -= 1

    async def read(self, number: int) -> CommandOutput:
        if number not in self._running:
            return CommandOutput(exit_code=KILLED)
        command, cleanup = self._running[number]
        output = await command.read()
        self._sandbox.check_open()
        if output.exit_code is not None and number in self._running:
            del self._running[number]
            discarding: asyncio.Task[None] = self._ended.start(command.discard_the_rest())
            discarding.add_done_callback(lambda _: cleanup.close())
        return output

    async def write(self, number: int, data: bytes, *, is_last: bool) -> None:
        if number not in self._running:
            raise InputError("The command has ended.")
        await self._running[number][0].write(data, is_last=is_last)

    def signal(self, number: int, *, may_tidy_up: bool) -> None:
        if number in self._running:
            self._running[number][0].process.signal_group(may_tidy_up=may_tidy_up)

    def drop(self, number: int) -> None:
        self.signal(number, may_tidy_up=False)
        if number in self._running:
            self._running.pop(number)[1].close()

    def _close(self) -> None:
        self._ended.cancel()
        for number in list(self._running):
            self.drop(number)
