"""One container. It lasts for as long as the host holds the lifeline, a connection to its pid 1."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import socket
import time
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelexec.common.host_memory import memory_held
from kernelexec.common.telemetry import error_name, ignoring
from kernelexec.common.threads import in_thread
from kernelexec.errors import SandboxError
from kernelexec.sandbox.containers.engine import GVISOR_ADVICE, Engine
from kernelexec.sandbox.containers.init_client import ContainerFiles, InitSocket
from kernelexec.sandbox.descriptors import has_hung_up
from kernelexec.sandbox.limits.cgroups import read_counters
from kernelexec.sandbox.limits.waits import waits_in_cgroup
from kernelexec.sandbox.protocol import KernelEnds, Template
from kernelexec.sandbox.supervised import SupervisedProcess

_log = logging.getLogger(__name__)
# Commands on the lifeline.
_KILL, _KILL_AND_WAIT, _MEMORY_EVENTS, _PROCESS_EVENTS = b"k", b"w", b"m", b"p"
_COMMAND_SECONDS = 5
_LONGEST_ANSWER = 4096
_DIAL_SECONDS = 0.005
_DIALS_BETWEEN_CHECKS = 100
_KERNEL_CONNECTIONS = ("control", "shell", "iopub", "stdout", "stderr")


class Container:
    files: ContainerFiles

    def __init__(self, engine: Engine, container_id: str, on_close: Callable[[Container], None]) -> None:
        self.id = container_id[:12]  # As the engine's own commands show it.
        self._engine = engine
        self._container_id = container_id
        self._on_close = on_close
        self._started_at = int(time.time()) - 1
        self._init: InitSocket | None = None
        self._lifeline: socket.socket | None = None
        self._lifeline_lock = asyncio.Lock()
        self._is_wanted = True
        self.cgroup: Path | None = None
        self._connection_numbers = itertools.count()
        self._numbers_by_connection: weakref.WeakKeyDictionary[socket.socket, int] = weakref.WeakKeyDictionary()
        self._limits_hit: Counter[str] = Counter()

    async def connect(self, folder: Path) -> None:
        """Wait for pid 1 to listen in `folder`."""
        for attempt in itertools.count(1):
            try:
                self._init = self._init or InitSocket(folder / "init")
                self._lifeline = await self._init.ask(do="lifeline")
            except (FileNotFoundError, ConnectionRefusedError, PermissionError):
                if attempt % _DIALS_BETWEEN_CHECKS == 0:
                    await self._check_still_starting(folder)
                await asyncio.sleep(_DIAL_SECONDS)
            else:
                self.files = ContainerFiles(self._init)
                self.cgroup = await in_thread(self._engine.cgroup_of, self._container_id)
                return

    async def _check_still_starting(self, folder: Path) -> None:
        if self._is_wanted and await in_thread(self._engine.is_running, self._container_id):
            return
        message = "Cannot create a sandbox: its container ended as it started."
        if self._engine.is_gvisor:
            message += f" gVisor must be allowed to make a socket. {GVISOR_ADVICE}"
        if (folder / "failure").exists():
            message += "\n" + (folder / "failure").read_text()
        raise SandboxError(message)

    @property
    def is_alive(self) -> bool:
        return self._lifeline is not None and not has_hung_up(self._lifeline)

    async def _ask(self, **request: Any) -> socket.socket:
        assert self._init
        return await self._init.ask(**request)

    async def start_kernel(self, template: Template, request: dict[str, Any]) -> KernelEnds:
        request = request | {"count_processes": self._engine.is_gvisor}
        if template.is_warmed_up:
            request["preload"] = template.libraries
        with contextlib.ExitStack() as on_failure:
            ends = []
            for part in _KERNEL_CONNECTIONS:
                connection = await self._ask(do="kernel", id=request["token"], part=part, request=request)
                ends.append(on_failure.enter_context(connection))
            on_failure.pop_all()
        control, *connections = ends
        return KernelEnds(SupervisedProcess(control), *connections)

    async def listen(self, port: int) -> None:
        connection = await self._ask(do="listen", port=port)
        connection.close()

    async def accept(self, port: int) -> socket.socket:
        number = next(self._connection_numbers)
        connection = await self._ask(do="accept", port=port, number=number)
        self._numbers_by_connection[connection] = number
        return connection

    async def break_off(self, connection: socket.socket) -> None:
        """The connection to pid 1 cannot carry a reset."""
        answer = await self._ask(do="break_off", number=self._numbers_by_connection[connection])
        answer.close()

    def memory_used(self) -> int:
        return memory_held(self.cgroup) if self.cgroup else 0

    def cpu_waits(self) -> dict[str, float]:
        return waits_in_cgroup(self.cgroup) if self.cgroup else {}

    def claim(self) -> None:
        """The engine's limits hold from the start."""

    async def _command(self, command: bytes) -> bytes:
        """If pid 1 does not answer in time, the container goes instead."""
        assert self._lifeline
        async with self._lifeline_lock:
            try:
                self._lifeline.send(command, socket.MSG_NOSIGNAL)
                answering = asyncio.get_running_loop().sock_recv(self._lifeline, _LONGEST_ANSWER)
                return await asyncio.wait_for(answering, _COMMAND_SECONDS)
            except OSError as error:
                _log.info("Sandbox %s did not answer (%s), and is ended", self.id, error_name(error))
                self.hang_up()
                return b""

    async def limits_hit(self) -> Counter[str]:
        if self.is_alive and self._engine.is_gvisor:
            # It has no counters. But if it is being killed, waiting for an answer finds that out.
            await self._command(_MEMORY_EVENTS)
        elif self.is_alive:
            memory_events = await self._command(_MEMORY_EVENTS)
            process_events = await self._command(_PROCESS_EVENTS)
            self._limits_hit |= read_counters(memory_events, process_events)
        if not self.is_alive and await in_thread(self._engine.ran_out_of_memory, self._container_id, self._started_at):
            self._limits_hit["memory"] += 1
        return self._limits_hit.copy()

    async def kill_processes(self) -> None:
        await self._kill(_KILL_AND_WAIT)

    async def shut_down(self) -> None:
        """Pid 1 stays, as it serves the files."""
        await self._kill(_KILL)

    async def _kill(self, command: bytes) -> None:
        if not await self._command(command):
            await in_thread(self._engine.remove, self._container_id)

    def hang_up(self) -> None:
        self._is_wanted = False
        if self._lifeline:
            with ignoring(OSError, _log, "hanging up on a container"):
                self._lifeline.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        self._on_close(self)
        for end in (self._lifeline, self._init):
            if end:
                end.close()
        await in_thread(self._engine.remove, self._container_id)
