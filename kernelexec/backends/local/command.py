"""The host's side of guest/command.py. It holds none of the output: the pipes are read when a caller asks."""

from __future__ import annotations

import asyncio
import io
import json
import logging
import os
import socket
from typing import Any

from kernelexec.backends.commands import CommandOutput
from kernelexec.common.sizes import KIB, MIB
from kernelexec.common.telemetry import ignoring
from kernelexec.common.text import plain
from kernelexec.errors import InputError, SandboxError
from kernelexec.sandbox.protocol import KILLED, KernelEnds
from kernelexec.sandbox.supervised import SupervisedProcess

_log = logging.getLogger(__name__)
_Stream = socket.socket | io.FileIO
_START_SECONDS = 30
_LONGEST_ANSWER = 64 * KIB
_MOST_READ = MIB
_POLL_SECONDS = 1.0
_AFTER_KILL_SECONDS = 0.3  # Of silence. A child outside its process group may keep the streams open for ever.


class Command:
    def __init__(self, ends: KernelEnds) -> None:
        assert isinstance(ends.process, SupervisedProcess)
        self._process = ends.process
        self._ends = ends
        self._stdin, self._orders = ends.shell, ends.iopub
        self._open_streams: set[_Stream] = {ends.stdout, ends.stderr}
        self._loop = asyncio.get_running_loop()
        self._exit_code: int | None = None
        self._was_killed = False
        self._news = asyncio.Event()
        self._writing = asyncio.Lock()
        self._sending: asyncio.Task[None] | None = None
        self._process.watch(self._on_exit, lambda: self._on_exit(KILLED))

    def _on_exit(self, code: int) -> None:
        if self._exit_code is None:
            self._exit_code = code
            self._news.set()

    async def begin(self, order: dict[str, Any]) -> int:
        """Return its pid, once it has started."""
        answers = b""
        with ignoring(OSError, _log, "starting a command"):
            async with asyncio.timeout(_START_SECONDS):
                await self._loop.sock_sendall(self._orders, json.dumps(order).encode() + b"\n")
                data = await self._loop.sock_recv(self._orders, _LONGEST_ANSWER)
                while data and len(answers) < _LONGEST_ANSWER:
                    answers += data
                    data = await self._loop.sock_recv(self._orders, _LONGEST_ANSWER)
        try:
            first, *failures = map(json.loads, answers.splitlines())
            pid = int(first["pid"])
            reasons = [plain(f"{failure['error']!s:.500}") for failure in failures]
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise SandboxError("The command did not start. The sandbox may be at a limit.") from None
        if reasons:
            raise InputError(f"The command did not start: {reasons[0]}")
        return pid

    def signal(self, *, may_tidy_up: bool) -> None:
        self._was_killed |= not may_tidy_up
        self._news.set()
        self._process.signal_group(may_tidy_up=may_tidy_up)

    async def read(self) -> CommandOutput:
        """As for a shell's `$(...)`, it has ended once it has exited and its children have closed its streams."""
        is_dead = self._was_killed and self._exit_code is not None
        if self._open_streams or self._exit_code is None:
            await self._wait(_AFTER_KILL_SECONDS if is_dead else _POLL_SECONDS)
        stdout, stderr = self._take(self._ends.stdout), self._take(self._ends.stderr)
        is_over = not self._open_streams or (is_dead and not stdout and not stderr)
        return CommandOutput(stdout, stderr, self._exit_code if is_over else None)

    async def _wait(self, seconds: float) -> None:
        self._news.clear()
        for stream in self._open_streams:
            self._loop.add_reader(stream.fileno(), self._news.set)
        timer = self._loop.call_later(seconds, self._news.set)
        try:
            await self._news.wait()
        finally:
            timer.cancel()
            self._stop_watching()

    def _stop_watching(self) -> None:
        for stream in self._open_streams:
            self._loop.remove_reader(stream.fileno())

    def _take(self, stream: _Stream) -> bytes:
        taken = bytearray()
        while stream in self._open_streams and len(taken) < _MOST_READ:
            try:
                data = os.read(stream.fileno(), _LONGEST_ANSWER)
            except BlockingIOError:
                break
            except OSError:  # A container's pid 1 has gone.
                data = b""
            if not data:
                self._open_streams.remove(stream)
            taken += data
        return bytes(taken)

    async def write(self, data: bytes, *, is_last: bool) -> None:
        async with self._writing:
            self._sending = asyncio.create_task(self._send(data, is_last=is_last))
            (failure,) = await asyncio.gather(self._sending, return_exceptions=True)
        if failure:
            raise InputError("The command's standard input is closed.")

    async def _send(self, data: bytes, *, is_last: bool) -> None:
        await self._loop.sock_sendall(self._stdin, data)
        if is_last:
            self._stdin.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._stop_watching()
        self._open_streams.clear()
        self._on_exit(KILLED)
        self._news.set()
        if self._sending and self._sending.cancel() and self._stdin.fileno() >= 0:
            self._loop.remove_writer(self._stdin.fileno())
        self._ends.close()
