"""Pid 1 of a container. It does for the host what descriptors do under bubblewrap.

Each connection starts with one line of JSON that says what it is for. This process has no more
privileges than a cell, and the host trusts it no more.
"""

import asyncio
import contextlib
import io
import json
import os
import signal
import socket
import struct
import sys
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Any

from . import bundle, container_files, home, linux, seccomp, supervisor, wire

_SOCKET = Path("/run/host/init")
_KERNEL_CONNECTIONS = ("control", "shell", "iopub", "stdout", "stderr")
_HAS_WORKDIR = "with-workdir" in sys.argv
_READY = b"\n"
_READ_SIZE = 1 << 18
_KILL_PAUSE_SECONDS = 0.001
_UNCLAIMED_SECONDS = 120  # After this, the host has died before it could dial.
# The host's commands on the lifeline. Each counter is in one of two files, by the version of cgroups.
_KILLS = {b"k": 1, b"w": 2000}  # How often to try. A kill takes time, so "w" repeats it until nothing is left.
_COUNTER_FILES = {b"m": ("memory.events", "memory/memory.oom_control"), b"p": ("pids.events", "pids/pids.events")}


async def _read(source: Any) -> bytes:
    loop = asyncio.get_running_loop()
    while True:
        is_readable = asyncio.Event()
        loop.add_reader(source.fileno(), is_readable.set)
        try:
            await is_readable.wait()
        finally:
            loop.remove_reader(source.fileno())
        with contextlib.suppress(BlockingIOError):
            return os.read(source.fileno(), _READ_SIZE)


async def _copy(source: Any, target: socket.socket) -> None:
    """If either end fails, the other sees its connection end, which is all that there is to say."""
    with contextlib.suppress(OSError):
        data = await _read(source)
        while data:
            await asyncio.get_running_loop().sock_sendall(target, data)
            data = await _read(source)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


async def _relay(inner: Any, outer: socket.socket) -> None:
    """`inner` is a socket, or the reading end of a pipe."""
    os.set_blocking(inner.fileno(), False)
    with inner, outer:
        inwards = [_copy(outer, inner)] if isinstance(inner, socket.socket) else []
        await asyncio.gather(_copy(inner, outer), *inwards)


async def _obey(command: bytes) -> bytes:
    with contextlib.suppress(ProcessLookupError):  # There is nothing else left.
        for attempt in range(_KILLS.get(command, 0)):
            await asyncio.sleep(_KILL_PAUSE_SECONDS if attempt else 0)
            os.kill(-1, signal.SIGKILL)
    paths = [Path("/sys/fs/cgroup", name) for name in _COUNTER_FILES.get(command, ())]
    counters = b"".join(path.read_bytes() for path in paths if os.access(path, os.R_OK))
    return counters.replace(b"\n", b";") + b"\n"


def _start_supervisor(request: dict[str, Any]) -> tuple[Any, ...]:
    """Our ends of the kernel's connections."""
    control, control_far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    stdout, stdout_far_end = os.pipe()
    stderr, stderr_far_end = os.pipe()
    if os.fork() == 0:  # Starting another Python would take far longer.
        supervisor.in_container(control_far_end.fileno(), stdout_far_end, stderr_far_end)
    for descriptor in (control_far_end.detach(), stdout_far_end, stderr_far_end):
        os.close(descriptor)
    control.send(json.dumps(request, ensure_ascii=False).encode())
    _, (shell, iopub) = wire.receive(control)
    return control, socket.socket(fileno=shell), socket.socket(fileno=iopub), io.FileIO(stdout), io.FileIO(stderr)


class _Init:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._kernel_connections: defaultdict[str, dict[str, socket.socket]] = defaultdict(dict)
        self._listeners: dict[int, socket.socket] = {}
        self._accepted: dict[int, tuple[socket.socket, asyncio.Task[None]]] = {}  # By the host's number.
        self._giving_up = self._loop.call_later(_UNCLAIMED_SECONDS, os._exit, 1)
        self._handlers = {
            "lifeline": self._lifeline,
            "kernel": self._kernel,
            "listen": self._listen,
            "accept": self._accept,
            "break_off": self._break_off,
        }

    async def serve(self, connection: socket.socket) -> None:
        # Whatever fails, the host sees the connection close, and reports that.
        with connection, contextlib.suppress(Exception):
            request = await self._read_request(connection)
            if request["do"] in container_files.REQUESTS:
                container_files.serve(request, connection, has_workdir=_HAS_WORKDIR)
            else:
                await self._handlers[request["do"]](request, connection)

    async def _read_request(self, connection: socket.socket) -> Any:
        line = b""
        while not line.endswith(b"\n"):
            data = await self._loop.sock_recv(connection, _READ_SIZE)
            if not data:
                raise ConnectionResetError
            line += data
        return json.loads(line)

    async def _lifeline(self, _: Any, connection: socket.socket) -> None:
        self._giving_up.cancel()
        try:
            connection.send(_READY)
            command = await self._loop.sock_recv(connection, 1)
            while command:
                connection.send(await _obey(command))
                command = await self._loop.sock_recv(connection, 1)
        finally:
            os._exit(0)

    async def _kernel(self, request: Any, connection: socket.socket) -> None:
        """The host dials once for each connection, and the last of them starts the kernel."""
        connections = self._kernel_connections[request["id"]]
        connections[request["part"]] = connection.dup()
        if len(connections) < len(_KERNEL_CONNECTIONS):
            connection.send(_READY)
            return
        del self._kernel_connections[request["id"]]
        try:
            ends = dict(zip(_KERNEL_CONNECTIONS, _start_supervisor(request["request"]), strict=True))
            connection.send(_READY)
            await asyncio.gather(*(_relay(end, connections[name]) for name, end in ends.items()))
        finally:
            for held in connections.values():
                held.close()

    async def _listen(self, request: Any, connection: socket.socket) -> None:
        listener = wire.listen_on_loopback(request["port"])
        listener.setblocking(False)
        self._listeners[request["port"]] = listener
        connection.send(_READY)

    async def _accept(self, request: Any, connection: socket.socket) -> None:
        client, _ = await self._loop.sock_accept(self._listeners[request["port"]])
        connection.send(_READY)
        relaying = asyncio.create_task(_relay(client, connection))
        self._accepted[request["number"]] = (client, relaying)
        await asyncio.wait([relaying])
        del self._accepted[request["number"]]

    async def _break_off(self, request: Any, connection: socket.socket) -> None:
        client, relaying = self._accepted[request["number"]]
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        relaying.cancel()
        await asyncio.wait([relaying])
        connection.send(_READY)


async def _serve() -> None:
    init = _Init()
    with socket.socket(socket.AF_UNIX) as listener:
        os.umask(0)  # The host may be any user.
        listener.bind(str(_SOCKET))
        os.umask(0o022)
        listener.listen()
        listener.setblocking(False)
        async with asyncio.TaskGroup() as connections:
            while True:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                connections.create_task(init.serve(connection))


def main() -> None:
    bundle.stop()
    try:
        linux.set_dumpable(False)
        linux.load_filter(seccomp.program(has_cgroup=True))
        if _HAS_WORKDIR:
            linux.load_filter(seccomp.workdir_program())
        home.create("/home/user")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Reaps every orphan.
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Pid 1 gets only the signals that it handles.
        asyncio.new_event_loop().run_until_complete(_serve())
    except Exception:
        # The container keeps no log. Once the host has connected, this folder is gone.
        _SOCKET.with_name("failure").write_text(traceback.format_exc(limit=-1))
