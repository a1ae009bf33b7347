"""A sandbox's commands, each with the clients that are following its output."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from kernelexec.api.session import AsyncSession
from kernelexec.backends.commands import CommandOutput, Order, Started
from kernelexec.common.sizes import MIB
from kernelexec.common.tasks import BackgroundTasks, seen_out
from kernelexec.errors import KernelExecError, SandboxError
from kernelexec.server.sandbox_files import drop_command, forward
from kernelexec.server.service import Service

_MOST_UNREAD_BYTES = 4 * MIB
_ENTRY_BYTES = 200
_GRACE_SECONDS = 10  # Once the server is stopping. Nothing tells a command that will end from one that never will.


class DeadlineError(KernelExecError):
    pass


Event = CommandOutput | KernelExecError


class Follower:
    """What one client has yet to be sent."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._size = 0
        self._has_news = asyncio.Event()
        self.has_room = asyncio.Event()
        self.has_room.set()

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._size += _size_of(event)
        self._has_news.set()
        if self._size > _MOST_UNREAD_BYTES:
            self.has_room.clear()

    def take_now(self) -> Event:
        event = self._events.popleft()
        self._size -= _size_of(event)
        if self._size <= _MOST_UNREAD_BYTES:
            self.has_room.set()
        return event

    async def take(self) -> Event:
        while not self._events:
            self._has_news.clear()
            await self._has_news.wait()
        return self.take_now()


def _size_of(event: Event) -> int:
    return _ENTRY_BYTES + (len(event.stdout) + len(event.stderr) if isinstance(event, CommandOutput) else 0)


class Process:
    def __init__(self, session: AsyncSession, started: Started, described: dict[str, Any]) -> None:
        self.pid = started.pid
        self.described = described | {"pid": started.pid}
        self._session = session
        self._number = started.number
        self.has_ended = asyncio.Event()
        self._was_killed = False
        self._bytes_since_kill = 0
        self._followers: list[Follower] = []
        self._missed = Follower()  # The latest of what came while nobody followed, for whoever does next.

    def follow(self) -> Follower:
        follower, self._missed = self._missed, Follower()
        self._followers.append(follower)
        return follower

    def unfollow(self, follower: Follower) -> None:
        self._followers.remove(follower)
        follower.has_room.set()

    def tell(self, event: Event) -> None:
        for follower in self._followers or [self._missed]:
            follower.put(event)
        while not self._missed.has_room.is_set():
            self._missed.take_now()

    async def pass_on_output(self) -> bool:
        """What there is, at the pace of the slowest client. Return whether it has ended."""
        for follower in list(self._followers):
            if not self._was_killed:
                await follower.has_room.wait()
        output: CommandOutput = await forward(self._session, "read_command", number=self._number)
        if output != CommandOutput():
            self.tell(output)
        self._bytes_since_kill += _size_of(output) if self._was_killed else 0
        if self._bytes_since_kill > _MOST_UNREAD_BYTES:
            raise SandboxError("The command was killed, but a process that it started goes on writing.")
        return output.exit_code is not None

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        await forward(self._session, "write_to_command", number=self._number, data=data, is_last=is_last)

    async def signal(self, *, may_tidy_up: bool) -> None:
        await forward(self._session, "signal_command", number=self._number, may_tidy_up=may_tidy_up)
        if not may_tidy_up:  # Little more can come, so no client is waited for.
            self._was_killed = True
            for follower in self._followers:
                follower.has_room.set()

    async def wait_for_end(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.has_ended.wait(), seconds)

    async def drop(self) -> None:
        await drop_command(self._session, self._number)


class Processes:
    def __init__(self, service: Service, session_id: str) -> None:
        self._service = service
        self._session_id = session_id
        self._running: list[Process] = []
        self._tasks = BackgroundTasks()

    def __iter__(self) -> Iterator[Process]:
        return iter(self._running)

    async def start(self, order: Order, described: dict[str, Any], seconds: float | None) -> Process:
        """It goes on if its client leaves, and is killed after `seconds`."""
        session = self._service.session(self._session_id)
        starting = forward(session, "start_command", order=order)
        started = await seen_out(starting, undo=lambda late: drop_command(session, late.number))
        process = Process(session, started, described)
        self._running.append(process)
        self._tasks.start(self._see_to_end(process, seconds))
        return process

    async def _see_to_end(self, process: Process, seconds: float | None) -> None:
        has_exited = False
        try:
            async with asyncio.timeout(seconds):
                await self._pass_on_all(process)
            has_exited = True
        except TimeoutError:
            process.tell(DeadlineError("The command was killed at its timeout."))
        except KernelExecError as error:
            process.tell(error)
        finally:
            with contextlib.suppress(ValueError):  # `stop` has removed it.
                self._running.remove(process)
            process.has_ended.set()
            if not has_exited:
                await seen_out(process.drop())

    async def _pass_on_all(self, process: Process) -> None:
        last_ordinary_moment = time.monotonic()
        while not await process.pass_on_output():
            if not self._service.keeper.is_stopping:
                last_ordinary_moment = time.monotonic()
            elif time.monotonic() - last_ordinary_moment > _GRACE_SECONDS:
                raise SandboxError("The command was killed, as the server is stopping.")

    def stop(self, reason: KernelExecError) -> None:
        while self._running:
            self._running.pop().tell(reason)
        self._tasks.cancel()
