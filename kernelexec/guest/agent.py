"""Pid 1 of a container. It does for the host what descriptors do under bubblewrap.

Each connection starts with one line of JSON that says what it is for. The agent has no more
privileges than a cell, and the host trusts it no more.
"""

import asyncio
import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Any

from . import agent_files, home, linux, seccomp, wire

_DOOR = "/run/host/agent"
_SUPERVISOR = (
    "import sys; sys.path[0] = '/opt/kernelexec'; import kernelexec_guest.supervisor as s; s.in_container()"
)
_PARTS = ("control", "shell", "iopub", "stdout", "stderr")
_COUNTERS = {b"m": ("memory.events", "memory/memory.oom_control"), b"p": ("pids.events", "pids/pids.events")}


async def _copy(source: Any, target: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    with contextlib.suppress(OSError):
        while True:
            loop.add_reader(source.fileno(), ready.set)
            try:
                await ready.wait()
            finally:
                loop.remove_reader(source.fileno())
                ready.clear()
            with contextlib.suppress(BlockingIOError):
                if not (data := os.read(source.fileno(), 1 << 16)):
                    break
                await loop.sock_sendall(target, data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


async def _relay(inner: Any, outer: socket.socket) -> None:
    os.set_blocking(inner.fileno(), False)
    with inner, outer:
        both_ways = [_copy(outer, inner)] if isinstance(inner, socket.socket) else []
        await asyncio.gather(_copy(inner, outer), *both_ways)


class Agent:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parts: defaultdict[str, dict[str, socket.socket]] = defaultdict(dict)
        self._listeners: dict[int, socket.socket] = {}
        self._abandon = self._loop.call_later(120, os._exit, 1)  # The host died before it could dial.

    async def serve(self, connection: socket.socket) -> None:
        line = b""
        while not line.endswith(b"\n"):
            if not (data := await self._loop.sock_recv(connection, 1 << 18)):
                return connection.close()
            line += data
        request = json.loads(line)
        if request["do"] in ("put", "scan", "size", "read"):
            return agent_files.serve(request, connection)
        try:
            await getattr(self, f"_{request['do']}")(request, connection)
        except Exception:
            connection.close()

    async def _lifeline(self, _: Any, connection: socket.socket) -> None:
        self._abandon.cancel()
        with contextlib.suppress(OSError):
            connection.send(b"\n")
            while command := await self._loop.sock_recv(connection, 1):
                answer = b""
                if command == b"k":
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(-1, signal.SIGKILL)
                for name in _COUNTERS.get(command, ()):
                    with contextlib.suppress(OSError):
                        answer += Path("/sys/fs/cgroup", name).read_bytes().replace(b"\n", b";")
                connection.send(answer + b"\n")
        os._exit(0)

    async def _kernel(self, request: Any, connection: socket.socket) -> None:
        parts = self._parts[request["id"]]
        parts[request["part"]] = connection
        if len(parts) < len(_PARTS):
            connection.send(b"\n")
            return
        del self._parts[request["id"]]
        control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
        subprocess.Popen(
            [sys.executable, "-S", "-c", _SUPERVISOR],
            stdin=theirs.fileno(),
            stdout=stdout_end,
            stderr=stderr_end,
        )
        for descriptor in (theirs.detach(), stdout_end, stderr_end):
            os.close(descriptor)
        control.send(json.dumps(request["request"], ensure_ascii=False).encode())
        shell, iopub = (socket.socket(fileno=number) for number in wire.receive(control)[1])
        connection.send(b"\n")
        ends = (control, shell, iopub, io.FileIO(stdout), io.FileIO(stderr))
        await asyncio.gather(*(_relay(end, parts[name]) for name, end in zip(_PARTS, ends, strict=True)))

    async def _listen(self, request: Any, connection: socket.socket) -> None:
        listener = self._listeners[request["port"]] = socket.create_server(
            ("127.0.0.1", request["port"]), backlog=512
        )
        listener.setblocking(False)
        with connection:
            connection.send(b"\n")

    async def _accept(self, request: Any, connection: socket.socket) -> None:
        client, _ = await self._loop.sock_accept(self._listeners[request["port"]])
        connection.send(b"\n")
        await _relay(client, connection)


async def _serve() -> None:
    agent, tasks = Agent(), set()
    with socket.socket(socket.AF_UNIX) as door:
        os.umask(0)  # The host may be any user.
        door.bind(_DOOR)
        os.umask(0o022)
        door.listen(64)
        door.setblocking(False)
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(door)
            tasks.add(task := asyncio.create_task(agent.serve(connection)))
            task.add_done_callback(tasks.discard)


def main() -> None:
    try:
        linux.hide_memory()
        linux.load_filter(seccomp.program(True))
        home.furnish("/home/user")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Reaps every orphan.
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Pid 1 gets only the signals that it handles.
        asyncio.new_event_loop().run_until_complete(_serve())
    except Exception:
        # The container keeps no log. Once the host has connected, this folder is gone.
        Path(_DOOR).with_name("failure").write_text(traceback.format_exc(limit=-1))
