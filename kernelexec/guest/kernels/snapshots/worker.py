"""Writes a part from a fork of the kernel, so that nothing which saving runs can change or end the session.

If the fork crashes or gets stuck on an item, another starts over without that item. Each attempt has its
own connection to the host, which keeps the last.
"""

import contextlib
import json
import os
import select
import signal
import stat
import time
import warnings
from collections.abc import Callable
from socket import SHUT_WR, socket
from typing import Any, NoReturn

from . import processes
from .parts import HostStoppedError, PartWriter, reason_for

Report = dict[str, Any]
_PROGRESS_SECONDS = 0.25
_READ_SIZE = 1 << 16


class StartOverError(Exception):
    """What has been written is of no use, as items in it have since been left out."""


class Attempt:
    def __init__(self, connection: socket, left_out: dict[str, str]) -> None:
        self.writer = PartWriter(connection, self.tell_of_progress)
        self.left_out = left_out  # The reason, by the item's name.
        self._messages: int | None = None
        self._told_at = 0.0

    def begin(self, name: str) -> None:
        """This item has the blame for whatever goes wrong next. With "", none has."""
        self._tell({"item": name})

    def tell_of_progress(self) -> None:
        if time.monotonic() - self._told_at > _PROGRESS_SECONDS:
            self._tell({})

    def _tell(self, message: Report) -> None:
        self._told_at = time.monotonic()
        unsent = b"" if self._messages is None else json.dumps(message).encode() + b"\n"
        while unsent and self._messages is not None:
            unsent = unsent[os.write(self._messages, unsent) :]

    def run_in_fork(self, write: Callable[["Attempt"], Report], messages: int) -> NoReturn:
        self._messages = messages
        try:
            _detach_from_session()
            self._tell({"end": write(self)})
        except StartOverError:
            self._tell({"end": {"left_out": self.left_out}})
        except BaseException as error:
            self._tell({"end": {"error": reason_for(error)}})
        finally:
            os._exit(0)


def _detach_from_session() -> None:
    processes.set_oom_score(os.getpid(), processes.FIRST_TO_DIE)
    warnings.simplefilter("ignore")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    # A fork shares each file's position with its parent, and even asking for one can move it.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # It was the listing's own, or its file cannot be read.
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)


def write_part(request: dict[str, Any], prepare: Callable[[Attempt], Callable[[Attempt], Report]]) -> Report:
    """`prepare` runs in the kernel, and returns what is to run in the fork. That returns the report."""
    left_out: dict[str, str] = {}
    with processes.others_spared():
        while True:
            with socket() as connection:
                connection.settimeout(None)
                connection.connect(("127.0.0.1", request["port"]))
                connection.settimeout(_PROGRESS_SECONDS)
                attempt = Attempt(connection, left_out)
                try:
                    write = prepare(attempt)
                    attempt.writer.flush()
                except HostStoppedError as error:
                    return {"error": reason_for(error)}
                report = _fork_and_watch(attempt, write, request["patience"])
                _wait_for_host(connection)
            if "left_out" not in report:
                return report
            left_out |= report["left_out"]


def _wait_for_host(connection: socket) -> None:
    """It hangs up once it has stored everything."""
    with contextlib.suppress(OSError):
        connection.shutdown(SHUT_WR)
        connection.settimeout(None)
        connection.recv(1)


def _fork_and_watch(attempt: Attempt, write: Callable[[Attempt], Report], patience: float) -> Report:
    messages, far_end = os.pipe()
    try:
        try:
            pid = os.fork()
            if pid == 0:
                attempt.run_in_fork(write, far_end)
        finally:
            os.close(far_end)
        try:
            return _watch(messages, patience)
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # A cell's own handler has reaped it.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    finally:
        os.close(messages)


def _watch(messages: int, patience: float) -> Report:
    poller = select.poll()
    poller.register(messages, select.POLLIN)
    item = ""
    unfinished = b""
    reason = f"saving it made no progress for {patience:g} seconds"
    while poller.poll(patience * 1000):
        data = os.read(messages, _READ_SIZE)
        if not data:
            reason = "saving it crashed, or ran out of memory"
            break
        *lines, unfinished = (unfinished + data).split(b"\n")
        for message in map(json.loads, lines):
            if "end" in message:
                return dict(message["end"])
            item = message.get("item", item)
    return {"left_out": {item: reason}} if item else {"error": reason}
