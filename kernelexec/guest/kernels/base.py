"""What the three kernels share: an ipykernel served from the main thread, over two ZMQ sockets.

IPKernelApp is left out. Its five sockets, threads and event loop are most of a kernel's start-up,
and the loop would be running under every cell.
"""

import contextlib
import gc
import importlib
import json
import logging
import os
import signal
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import zmq
from ipykernel.kernelbase import Kernel
from jupyter_client.jsonutil import json_clean, json_default
from jupyter_client.session import Session

from ..supervisor import REPORT_POSITION
from . import cell_file, usage
from .streams import Streams

INTERRUPTED = 128 + signal.SIGINT
_REHEARSAL_FILE = Path("/run/rehearsal")


@dataclass(frozen=True)
class Cell:
    code: str
    path: Path
    number: int
    is_last: bool  # After the last cell, the kernel ends as a script does.


@dataclass
class Outcome:
    exit_code: int = 0  # Negative for a signal.
    ename: str = ""
    evalue: str = ""
    traceback: tuple[str, ...] = ()
    state_lost: bool = False
    line: int | None = None  # Where it was interrupted, if that was not known in time for the position file.
    limits: list[str] = field(default_factory=list)  # The settings whose limits it was found to be at.
    lacks_package: bool = False


def _pack(value: Any) -> bytes:
    try:
        text = json.dumps(value, default=json_default, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        text = json.dumps(json_clean(value), ensure_ascii=False)
    return text.encode(errors="replace")


class _OrderedSession(Session):
    """Numbers each message with a mark in the streams, and waits until the host has each display.

    So a crash loses nothing that was shown, and a slow host holds the kernel back.
    """

    streams: Streams | None = None
    unconfirmed = 0

    def send(
        self, stream: Any, msg_or_type: Any, content: Any = None, parent: Any = None, *_: Any, **__: Any
    ) -> Any:
        message = msg_or_type if isinstance(msg_or_type, dict) else self.msg(msg_or_type, content, parent)
        if not (self.streams and self.streams.in_kernel):
            return message
        self.streams.flush()
        packed = _pack(message["content"])
        with self.streams.lock:
            # An interrupt between two frames would leave half a message on the socket.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                numbered = {"content": packed, "metadata": {"mark": self.streams.mark()}}
                stream.send_multipart(self.serialize(message | numbered))
                self.unconfirmed += not (is_reply := message["msg_type"].endswith("_reply"))
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            while self.unconfirmed and not is_reply:
                stream.recv()
                self.unconfirmed -= 1
        return message


def _bound(context: zmq.Context[Any], listener: int) -> Any:
    socket = context.socket(zmq.PAIR)
    socket.setsockopt(zmq.USE_FD, listener)
    socket.bind(f"ipc://@{listener}")
    return socket


def _finished(coroutine: Coroutine[Any, Any, Any]) -> None:
    """Run one of ipykernel's handlers, which never really wait."""
    with contextlib.suppress(StopIteration):
        coroutine.send(None)


class CellKernel(Kernel):
    rehearsal: ClassVar[str] = ""  # A cell that leaves no trace.
    streams: Streams
    position: int

    def __init__(self) -> None:
        self.faults: list[str] = []  # What went wrong and did not stop a cell, for the host's log.
        self._disk_was_full = False
        log = logging.Logger("kernel", logging.CRITICAL + 1)
        super().__init__(session=_OrderedSession(key=b"", username="kernel"), log=log, _execute_sleep=0)  # type: ignore[no-untyped-call]

    def preload(self, libraries: list[str]) -> None:
        """In the template: load `libraries`, and do whatever is slow only the first time."""

    def is_shadowed_by(self, folder: str) -> bool:
        """Whether a file in `folder` would have changed what was preloaded, had it been there."""
        return False

    def enter(self, request: dict[str, Any]) -> None:
        """In the sandbox, before any cell: become a new process."""

    def rehearse(self, path: Path) -> None:
        """Go through the motions of a cell."""

    def add_tool(self, name: str, description: str) -> None:
        raise NotImplementedError

    def run_cell(self, cell: Cell) -> Outcome:
        """Run a cell, calling `started` first."""
        raise NotImplementedError

    def after_reply(self) -> None:
        """Get ready for the next cell, while the host is busy with the last one's result."""

    def set_variables(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        time.tzset()

    def started(self) -> None:
        """Tell the host that signals will now reach the cell."""
        with self.streams.lock:
            self.streams.mark(cell_begins=True)

    def display(self, data: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        self.send_response(self.iopub_socket, "display_data", {"data": data, "metadata": metadata or {}})  # type: ignore[no-untyped-call]

    def serve(self, request: dict[str, Any]) -> NoReturn:
        assert isinstance(self.session, _OrderedSession)
        shell, iopub, self.position = request["descriptors"]
        self.streams = self.session.streams = Streams(request["token"])
        context = zmq.Context()
        socket, self.iopub_socket = _bound(context, shell), _bound(context, iopub)
        for number in (signal.SIGINT, REPORT_POSITION):
            signal.signal(number, lambda *_: None)  # SIG_IGN would be passed on to child processes.
        self.shell_handlers["shadow_request"] = self.shadow_request
        self.enter(request)
        gc.freeze()
        while True:
            _, frames = self.session.feed_identities(socket.recv_multipart())
            header, _, metadata, content = map(json.loads, frames[1:5])  # type: ignore[arg-type]
            message = {"header": header, "metadata": metadata, "content": content}
            self.set_parent([], message)  # type: ignore[no-untyped-call]
            self.streams.repair()
            _finished(self.shell_handlers[header["msg_type"]](socket, [], message))

    async def kernel_info_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """The host's check that the kernel is up. Bash's banner, which is left out, would start a process."""
        # A fork copies each page that it first writes to. A spare has time for that, and a cell has not.
        _REHEARSAL_FILE.write_text(self.rehearsal)
        self.rehearse(_REHEARSAL_FILE)
        _REHEARSAL_FILE.unlink()
        usage.has_busy_process()
        usage.disk_is_full()
        self.send_response(  # type: ignore[no-untyped-call]
            stream, "kernel_info_reply", {"status": "ok", "implementation": self.implementation}
        )

    async def shadow_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """Before the first cell: would the workspace's files have changed what was preloaded?"""
        reply = {"is_shadowed": self.is_shadowed_by(str(cell_file.WORKSPACE))}
        self.send_response(stream, "shadow_reply", reply)  # type: ignore[no-untyped-call]

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        code, metadata = parent["content"]["code"], parent["metadata"]
        if "variables" in metadata:
            self._claim(metadata)
        cell = Cell(code, cell_file.store(metadata["file"], code), metadata["number"], metadata["last"])
        os.ftruncate(self.position, 0)
        outcome = self.run_cell(cell)
        if cell.is_last:
            usage.wait_for_busy_processes()
        outcome.limits += self._limits_reached(failed=outcome.exit_code != 0)
        reply = vars(outcome) | {"status": "error" if outcome.exit_code else "ok", "faults": self.faults}
        self.send_response(stream, "execute_reply", reply)  # type: ignore[no-untyped-call]
        self.faults = []
        if not cell.is_last:
            self.after_reply()

    def _limits_reached(self, *, failed: bool) -> list[str]:
        limits = []
        disk_is_full = usage.disk_is_full()
        if disk_is_full and (failed or not self._disk_was_full):
            limits.append("disk")
        self._disk_was_full = disk_is_full
        if failed and usage.is_at_process_limit():
            limits.append("processes")
        return limits

    async def complete_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        try:
            await super().complete_request(stream, ident, parent)  # type: ignore[no-untyped-call]
        except Exception:  # Not worth the session's variables.
            self.send_response(stream, "complete_reply", {"status": "ok", "matches": []})  # type: ignore[no-untyped-call]

    def _claim(self, cell: dict[str, Any]) -> None:
        if cell["certificates"]:
            Path("/run/certificates.pem").write_text(cell["certificates"])
        self.set_variables(cell["variables"])
        for name, description in cell["tools"].items():
            self.add_tool(name, description)

    def write_position(self, path: Path, line: int) -> None:
        os.ftruncate(self.position, 0)
        os.write(self.position, f'File "{path}", line {line}\n'.encode())


def load_kernel(language: str) -> CellKernel:
    kernel: CellKernel = importlib.import_module(f"{__package__}.{language}.kernel").create()
    return kernel
