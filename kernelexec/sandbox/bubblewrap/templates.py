"""The host's side of guest/template.py, and of the kernels that a template forks without a supervisor."""

from __future__ import annotations

import asyncio
import io
import itertools
import logging
import os
import socket
from collections.abc import Callable, Sequence

from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.guest.constants import (
    ASK_POSITION,
    INTERRUPT,
    KILL_KERNEL,
    SUPERVISED,
    TEMPLATE_IS_READY,
    UNSENT_BYTES,
    UNSENT_FILLER,
    UNSENT_HEADER,
)
from kernelexec.guest.position import read_position
from kernelexec.sandbox.bubblewrap.requests import send
from kernelexec.sandbox.descriptors import has_hung_up, try_send
from kernelexec.sandbox.protocol import KILLED

_log = logging.getLogger(__name__)
_LONGEST_REPORT = 64
Ending = asyncio.Future[int | None]  # A kernel's exit code, or None if its template has died first.


class RunningTemplate:
    def __init__(self, channel: socket.socket) -> None:
        self.is_ready = False
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._endings: dict[bytes, Ending] = {}
        self._loop.add_reader(channel.fileno(), self._read)

    @property
    def is_alive(self) -> bool:
        return not has_hung_up(self._channel)

    async def fork(self, descriptors: Sequence[int], *, is_supervised: bool) -> Ending | None:
        """A supervisor reports its kernel's end by itself."""
        number = SUPERVISED if is_supervised else b"%d" % next(self._numbers)
        await send(self._channel, number, descriptors)
        if is_supervised:
            return None
        self._endings[number] = self._loop.create_future()
        return self._endings[number]

    def _read(self) -> None:
        report = b""
        with ignoring(ConnectionError, _log, "reading from a template"):
            report = self._channel.recv(_LONGEST_REPORT)
        if report == TEMPLATE_IS_READY:
            self.is_ready = True
        elif report:
            number, exit_code = report.split()
            self._endings.pop(number).set_result(int(exit_code))
        else:
            self.close()

    def close(self) -> None:
        if self._channel.fileno() < 0:
            return
        self.is_ready = False
        self._loop.remove_reader(self._channel.fileno())
        self._channel.close()
        for ending in self._endings.values():
            ending.set_result(None)
        self._endings.clear()


class UnsupervisedProcess:
    """A sandbox's first kernel. Pid 1 passes on the signals, so the kernel can outlive its template."""

    def __init__(
        self, lifeline: socket.socket, ending: Ending, position: io.FileIO, unsent: io.FileIO, pidfd: io.FileIO
    ) -> None:
        self._lifeline = lifeline
        self._ending = ending
        self._position = position
        self._unsent = unsent
        self._pidfd = pidfd
        self._is_orphaned = False

    def watch(self, on_exit: Callable[[int], None], on_malformed_data: Callable[[], None]) -> None:
        self._on_exit = on_exit
        self._ending.add_done_callback(self._on_report)

    def _on_report(self, ending: Ending) -> None:
        exit_code = ending.result()
        if exit_code is not None:
            self._on_exit(exit_code)
        elif not self._pidfd.closed:
            self._is_orphaned = True
            ending.get_loop().add_reader(self._pidfd.fileno(), self._on_orphans_end)

    def _on_orphans_end(self) -> None:
        """Only a parent is told the exit code."""
        self._ending.get_loop().remove_reader(self._pidfd.fileno())
        self._on_exit(KILLED)

    def interrupt(self) -> None:
        try_send(self._lifeline, INTERRUPT)

    def ask_position(self) -> asyncio.Future[str]:
        if self._position.closed:
            return self._ending.get_loop().create_future()
        try_send(self._lifeline, ASK_POSITION)
        return in_thread(_read_and_close, os.dup(self._position.fileno()))

    def warn_of_kill(self) -> None:
        try_send(self._lifeline, ASK_POSITION)

    def unsent_output(self) -> tuple[int, bytes]:
        content = os.pread(self._unsent.fileno(), UNSENT_HEADER + UNSENT_BYTES, 0)
        place = int.from_bytes(content[:UNSENT_HEADER])
        return place, content[UNSENT_HEADER:].rstrip(UNSENT_FILLER)

    def close(self) -> None:
        if self._pidfd.closed:
            return
        self._ending.remove_done_callback(self._on_report)
        if self._is_orphaned:
            self._ending.get_loop().remove_reader(self._pidfd.fileno())
        if not has_hung_up(self._lifeline):
            try_send(self._lifeline, KILL_KERNEL)
        for file in (self._pidfd, self._position, self._unsent):
            file.close()


def _read_and_close(position: int) -> str:
    with io.FileIO(position):
        return read_position(position)
