"""One inner sandbox. It lasts for as long as the host holds the lifeline, a socket that its pid 1 reads."""

from __future__ import annotations

import asyncio
import contextlib
import io
import itertools
import logging
import os
import socket
import struct
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelexec.common.host_memory import memory_held
from kernelexec.common.tasks import detached_task
from kernelexec.common.telemetry import ignoring, new_id
from kernelexec.common.threads import in_thread
from kernelexec.guest.constants import KILL_ALL
from kernelexec.sandbox.bubblewrap import arguments
from kernelexec.sandbox.bubblewrap.files import SandboxFiles
from kernelexec.sandbox.bubblewrap.launcher import Launcher
from kernelexec.sandbox.bubblewrap.requests import readable, receive, send
from kernelexec.sandbox.bubblewrap.templates import UnsupervisedProcess
from kernelexec.sandbox.descriptors import file_of, has_hung_up, own, root_of, socket_pair, stream_socket
from kernelexec.sandbox.environment import RUN_TMPFS_OPTIONS, disk_tmpfs_options
from kernelexec.sandbox.limits.cgroups import Cgroup
from kernelexec.sandbox.limits.waits import waits_in_proc
from kernelexec.sandbox.limits.watchdog import Watchdog
from kernelexec.sandbox.pending_kill import has_been_killed
from kernelexec.sandbox.protocol import KernelEnds, KernelProcess, Limits, Template
from kernelexec.sandbox.supervised import SupervisedProcess

_log = logging.getLogger(__name__)
_sandbox_numbers = itertools.count()


def _next_cpus(count: int) -> list[int]:
    """Without a quota, a sandbox is pinned to its share of the CPUs. Sandboxes take them in turn."""
    cpus = sorted(os.sched_getaffinity(0))
    first = next(_sandbox_numbers) * count
    return [cpus[(first + offset) % len(cpus)] for offset in range(min(count, len(cpus)))]


class BubblewrapSandbox:
    files: SandboxFiles

    def __init__(self, launcher: Launcher, limits: Limits, cgroup: Cgroup | None) -> None:
        self.id = new_id()
        self._launcher = launcher
        self._limits = limits
        self.cgroup = cgroup.memory_folder if cgroup else None
        self._cgroup = cgroup
        self._lifeline, self._lifeline_far_end = socket_pair()
        self._lifeline_lock = asyncio.Lock()
        self._init_pidfd: io.FileIO | None = None
        self._init_status: io.FileIO | None = None
        self._has_had_kernel = False
        self._listeners: dict[int, socket.socket] = {}
        self._watchdog: Watchdog | None = None
        self._watching: asyncio.Task[None] | None = None
        self._affinity = None if cgroup and cgroup.limits_cpu else _next_cpus(limits.cpus)

    async def start(self, packages: Mapping[str, Path]) -> None:
        launcher = self._launcher
        below = len(str(launcher.packages_folder)) + 1
        relative_packages = {target: str(path)[below:] for target, path in packages.items()}
        request = {
            "do": "sandbox",
            "binds": arguments.own_binds(relative_packages, launcher.workdir_mounts),
            "scratch": disk_tmpfs_options(self._limits),
            "run": RUN_TMPFS_OPTIONS,
            "has_cgroup": self._cgroup is not None,
            "has_workdir": launcher.workdir_mounts is not None,
        }
        pidfd, status, *folders = await launcher.ask(request, (self._lifeline, self._lifeline_far_end))
        self._init_pidfd = file_of(pidfd)
        self._init_status = file_of(status)
        self.files = SandboxFiles(launcher.user, *folders)
        if not self._cgroup:
            self._watchdog = Watchdog(pidfd, self._limits.memory)

    @property
    def is_alive(self) -> bool:
        assert self._init_status
        if has_hung_up(self._lifeline) or has_been_killed(self._init_status):
            return False
        return self._launcher.is_alive

    async def start_kernel(self, template: Template, request: dict[str, Any]) -> KernelEnds:
        assert self._init_pidfd
        running = await self._launcher.template(template)
        is_first, self._has_had_kernel = not self._has_had_kernel, True
        # Our ends are closed only on failure. The kernel's are closed here once they have been sent.
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            control, control_far_end = socket_pair()
            ours.enter_context(control)
            theirs.enter_context(control_far_end)
            stdout, stdout_far_end = self._pipe(ours, theirs)
            stderr, stderr_far_end = self._pipe(ours, theirs)
            cgroup_files = self._cgroup.open_for_joining() if self._cgroup else []
            for descriptor in cgroup_files:
                theirs.callback(os.close, descriptor)
            # The request waits in the kernel's own socket, so that the template never holds it.
            changed_variables = dict(request["env"].items() - self._launcher.template_variables.items())
            own_part = {"affinity": self._affinity, "count_processes": not self._cgroup, "env": changed_variables}
            await send(control, request | own_part)
            passed = [
                control_far_end.fileno(),
                stdout_far_end,
                stderr_far_end,
                self._init_pidfd.fileno(),
                *cgroup_files,
            ]
            process: KernelProcess
            try:
                ending = await running.fork(passed, is_supervised=not is_first)
                theirs.close()
                shell, iopub, *of_process = await receive(control)
            except OSError:
                raise self._launcher.failure() from None
            ours.pop_all()
        if ending:
            control.close()
            process = UnsupervisedProcess(self._lifeline, ending, *map(file_of, of_process))
        else:
            process = SupervisedProcess(control)
        return KernelEnds(process, stream_socket(shell), stream_socket(iopub), stdout, stderr)

    def _pipe(self, ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[io.FileIO, int]:
        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        reader = ours.enter_context(file_of(read_end))
        theirs.enter_context(file_of(write_end))
        user = self._launcher.user
        if user is not None:
            os.fchown(write_end, user, user)  # Or /dev/stderr could not be opened.
        return reader, write_end

    async def listen(self, port: int) -> None:
        assert self._init_pidfd
        reply = socket_pair()
        with reply[0]:
            (listener,) = await self._launcher.ask({"do": "listen", "port": port}, reply, self._init_pidfd.fileno())
        self._listeners[port] = own(socket.socket(fileno=listener))

    async def accept(self, port: int) -> socket.socket:
        connection, _ = await asyncio.get_running_loop().sock_accept(self._listeners[port])
        return own(connection)

    async def break_off(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def claim(self) -> None:
        if self._watchdog:
            self._watching = detached_task(self._watchdog.watch())

    def memory_used(self) -> int:
        if self._watchdog:
            return self._watchdog.memory_used()
        return memory_held(self.cgroup, self.files.used_bytes()) if self.cgroup else 0

    def cpu_waits(self) -> dict[str, float]:
        assert self._init_pidfd
        return waits_in_proc(f"{root_of(self._init_pidfd.fileno())}/proc") if self.is_alive else {}

    async def limits_hit(self) -> Counter[str]:
        if self._cgroup:
            return self._cgroup.limits_hit()
        return Counter(memory=self._watchdog.kills if self._watchdog else 0)

    async def kill_processes(self) -> None:
        # If it were cancelled, its answer would be taken for that of the next.
        await asyncio.shield(self._have_init_kill())

    async def _have_init_kill(self) -> None:
        async with self._lifeline_lock:  # Of two readers of one socket, asyncio would wake only the second.
            with ignoring(OSError, _log, "killing a sandbox's processes"):
                self._lifeline.send(KILL_ALL)
                await asyncio.get_running_loop().sock_recv(self._lifeline, len(KILL_ALL))

    async def shut_down(self) -> None:
        with ignoring(OSError, _log, "shutting a sandbox down"):
            self._lifeline.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        for end in (self._lifeline, *self._listeners.values()):
            end.close()
        if self._init_status:
            self._init_status.close()
        if self._init_pidfd:
            with self._init_pidfd:
                await readable(self._init_pidfd)  # Which a pidfd is once its process has ended.
        if hasattr(self, "files") and self.files.are_few():
            self.files.close()
        elif hasattr(self, "files"):
            await in_thread(self.files.close)  # This frees the tmpfs, which may take a while.
        if self._cgroup:
            await self._cgroup.remove()
