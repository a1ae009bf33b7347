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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import zmq
from ipykernel.kernelbase import Kernel
from jupyter_client.jsonutil import json_clean, json_default
from jupyter_client.session import Session

from ..supervisor import REPORT_POSITION
from . import beside
from .beside import CELLS
from .streams import Streams

_CELLS_KEPT, _CELL_BYTES_KEPT = 200, 16 * 2**20


@dataclass
class Outcome:
    exit_code: int = 0  # Negative for a signal.
    ename: str = ""
    evalue: str = ""
    traceback: tuple[str, ...] = ()
    state_lost: bool = False
    line: int | None = None  # Where it was interrupted, if that was not known in time for the position file.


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
    suffix: ClassVar[str]
    rehearsal: ClassVar[str] = ""  # A cell that leaves no trace.
    streams: Streams
    position: int

    def __init__(self) -> None:
        self._uses_own_folder = False
        self._stored: dict[Path, int] = {}
        log = logging.Logger("kernel", logging.CRITICAL + 1)
        super().__init__(session=_OrderedSession(key=b"", username="kernel"), log=log, _execute_sleep=0)  # type: ignore[no-untyped-call]

    def preload(self, libraries: list[str]) -> None:
        """In the template: load `libraries`, and do whatever is slow only the first time."""

    def enter(self, request: dict[str, Any]) -> None:
        """In the sandbox, before any cell: become a new process."""

    def rehearse(self, path: Path) -> None:
        """Go through the motions of a cell."""

    def add_tool(self, name: str, description: str) -> None:
        raise NotImplementedError

    def run_cell(self, path: Path, code: str, last: bool) -> Outcome:
        """Run a cell, calling `started` first. After the `last` one, end as a script does."""
        raise NotImplementedError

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
        CELLS.mkdir(exist_ok=True)
        (path := CELLS / f"rehearsal{self.suffix}").write_text(self.rehearsal)
        self.rehearse(path)
        path.unlink()
        any(map(_is_running, os.listdir("/proc")))
        self.send_response(  # type: ignore[no-untyped-call]
            stream, "kernel_info_reply", {"status": "ok", "implementation": self.implementation}
        )

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        code, cell = parent["content"]["code"], parent["metadata"]
        if "variables" in cell:
            self._claim(cell)
        path = self._store(code, cell["number"])
        os.ftruncate(self.position, 0)
        self._uses_own_folder |= beside.is_wanted(code)
        if self._uses_own_folder:
            beside.link_workspace()
        outcome = self.run_cell(path, code, cell["last"])
        if cell["last"] or ">(" in code:
            _let_children_settle()
        self.bring_files_home()
        reply = vars(outcome) | {"status": "error" if outcome.exit_code else "ok"}
        self.send_response(stream, "execute_reply", reply)  # type: ignore[no-untyped-call]

    def bring_files_home(self) -> None:
        try:
            if self._uses_own_folder:
                beside.move_to_workspace()
        except OSError as error:
            self.streams.write_error(
                f"Files written beside the cell were not all kept: {error}\n".encode(errors="replace")
            )

    async def complete_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        try:
            await super().complete_request(stream, ident, parent)  # type: ignore[no-untyped-call]
        except Exception:  # Not worth the session's variables.
            self.send_response(stream, "complete_reply", {"status": "ok", "matches": []})  # type: ignore[no-untyped-call]

    def _store(self, code: str, number: int) -> Path:
        """Write the cell's file. Old ones go, or a long session would fill /run."""
        CELLS.mkdir(exist_ok=True)
        path = CELLS / f"cell_{number}{self.suffix}"
        self._stored[path] = path.write_bytes(code.encode())
        while len(self._stored) > _CELLS_KEPT or sum(self._stored.values()) > _CELL_BYTES_KEPT:
            (oldest := next(iter(self._stored))).unlink(missing_ok=True)
            del self._stored[oldest]
        return path

    def _claim(self, cell: dict[str, Any]) -> None:
        if cell["certificates"]:
            Path("/run/certificates.pem").write_text(cell["certificates"])
        self.set_variables(cell["variables"])
        for name, description in cell["tools"].items():
            self.add_tool(name, description)

    def write_position(self, path: Path, line: int) -> None:
        os.ftruncate(self.position, 0)
        os.write(self.position, f'File "{path}", line {line}\n'.encode())


def _let_children_settle() -> None:
    """Wait a moment for processes that are still busy, such as a `tee` with the script's last lines."""
    deadline = time.monotonic() + 0.2
    while any(map(_is_running, os.listdir("/proc"))) and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_running(pid: str) -> bool:
    if not pid.isdigit() or int(pid) in (1, os.getpid()):
        return False
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"RD"
    except (OSError, IndexError):
        return False


def load_kernel(language: str) -> CellKernel:
    kernel: CellKernel = importlib.import_module(f"{__package__}.{language}").create()
    return kernel
