"""The host's side of guest/supervisor.py. In a container, what it says is a cell's word."""

from __future__ import annotations

import asyncio
import json
import logging
import socket
from collections.abc import Callable

from kernelexec.common.sizes import KIB
from kernelexec.common.telemetry import error_name
from kernelexec.guest.constants import ASK_POSITION, INTERRUPT, KILL_GROUP, TERMINATE_GROUP
from kernelexec.sandbox.descriptors import try_send
from kernelexec.sandbox.protocol import KILLED

_log = logging.getLogger(__name__)
_READ_SIZE = 64 * KIB


class SupervisedProcess:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._loop = asyncio.get_running_loop()
        self._position: asyncio.Future[str] = self._loop.create_future()
        self._unfinished_report = b""

    def watch(self, on_exit: Callable[[int], None], on_malformed_data: Callable[[], None]) -> None:
        self._on_exit = on_exit
        self._on_malformed_data = on_malformed_data
        self._loop.add_reader(self._control.fileno(), self._read)

    def _read(self) -> None:
        try:
            data = self._control.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError as error:
            _log.debug("A supervisor's connection ended with %s", error_name(error))
            data = b""
        if data:
            self._take_reports(data)
        else:
            self.close()
            self._on_exit(KILLED)

    def _take_reports(self, data: bytes) -> None:
        """They are lines of JSON."""
        *lines, self._unfinished_report = (self._unfinished_report[-_READ_SIZE:] + data).split(b"\n")
        try:
            for report in map(json.loads, lines):
                if "exit" in report:
                    self._on_exit(int(report["exit"]))
                elif not self._position.done():
                    self._position.set_result(str(report["position"]))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            self._on_malformed_data()

    def interrupt(self) -> None:
        try_send(self._control, INTERRUPT)

    def signal_group(self, *, may_tidy_up: bool) -> None:
        """With SIGTERM, or else with SIGKILL."""
        try_send(self._control, TERMINATE_GROUP if may_tidy_up else KILL_GROUP)

    def ask_position(self) -> asyncio.Future[str]:
        self._position = self._loop.create_future()
        try_send(self._control, ASK_POSITION)
        return self._position

    def warn_of_kill(self) -> None:
        try_send(self._control, ASK_POSITION)

    def unsent_output(self) -> tuple[int, bytes]:
        """It writes each line at once."""
        return 0, b""

    def close(self) -> None:
        """The supervisor kills its kernel once the host hangs up."""
        if self._control.fileno() >= 0:
            self._loop.remove_reader(self._control.fileno())
            self._control.close()
