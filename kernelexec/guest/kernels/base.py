"""What the three kernels share: an ipykernel served from the main thread, over two ZMQ sockets.

IPKernelApp is left out. Its five sockets, threads and event loop are most of a kernel's start-up,
and the loop would be running under every cell.
"""

import contextlib
import gc
import importlib
import logging
import os
import signal
import time
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import zmq
from ipykernel.kernelbase import Kernel

from .. import bundle
from ..constants import CERTIFICATES, PACKAGES, R_PACKAGES, REPORT_POSITION, WORKSPACE
from ..site.pip import FAILED_INSTALL
from . import cell_file, data_folders, standard_input, usage
from .messaging import OrderedSession
from .snapshots import process_state, steps
from .snapshots.journal import Journal
from .snapshots.parts import Part
from .snapshots.worker import Attempt
from .streams import DescriptorReserve, Streams

INTERRUPTED = 128 + signal.SIGINT
_WARM_UP_ROUNDS = 4
_REHEARSAL_FILE = Path("/run/rehearsal")


@dataclass(frozen=True)
class Cell:
    code: str
    path: Path
    number: int
    is_last: bool  # After the last cell, the kernel ends as a script does.
    args: list[str]
    has_stdin: bool  # It is on descriptor 0 while the cell runs.
    is_script: bool  # No last value and no magics, and the interpreter's own report of an error.
    table_cells: int  # How many of a data frame's values go with its display.
    imitates_e2b: bool  # Lists, dicts and charts go as JSON too, and python/patches/e2b.py applies.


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


def _bind(socket: Any, listener: int) -> None:
    socket.setsockopt(zmq.USE_FD, listener)
    socket.bind(f"ipc://@{listener}")


def _run_handler(coroutine: Coroutine[Any, Any, Any]) -> None:
    """Run one of ipykernel's handlers, which never really wait."""
    with contextlib.suppress(StopIteration):
        coroutine.send(None)


class CellKernel(Kernel):
    """A language's kernel overrides the methods from `preload` to `after_reply`, of which it needs only two."""

    rehearsal: ClassVar[str] = ""  # A cell that leaves no trace.
    trial_cell: ClassVar[str] = ""  # One that does what most do, for trial.py. It may show one value.
    streams: Streams
    position: int  # A descriptor of the file that tells the supervisor which line is running.

    def __init__(self) -> None:
        self.faults: list[str] = []  # What went wrong and did not stop a cell, for the host's log.
        self.variables_at_start: dict[bytes, bytes] = {}
        self._disk_was_full = False
        self.descriptor_reserve = DescriptorReserve()
        self._package_sets: list[str | bool] = [False, False]
        log = logging.Logger("kernel", logging.CRITICAL + 1)
        self._messages = OrderedSession(key=b"", username="kernel")
        super().__init__(session=self._messages, log=log, _execute_sleep=0)  # type: ignore[no-untyped-call]
        for kind in ("rehearsal", "shadow", "replaced", "limits", "snapshot"):
            self.shell_handlers[f"{kind}_request"] = getattr(self, f"{kind}_request")

    def preload(self, libraries: list[str]) -> None:
        """In the template: load `libraries`, and do whatever is slow only the first time."""

    def warm_up(self) -> None:
        """In the template: exchange messages with itself, so that no fork is the first to run that code."""
        with zmq.Context() as context, context.socket(zmq.PAIR) as near, context.socket(zmq.PAIR) as far:
            near.bind(f"ipc://@{os.getpid()}")
            far.connect(f"ipc://@{os.getpid()}")
            for _ in range(_WARM_UP_ROUNDS):
                far.send_multipart(self._messages.frames_of(self._messages.msg("rehearsal_request"), b"{}", 0))
                self._messages.receive(near)

    def practise(self) -> None:
        """In a trial: use the preloaded libraries as cells do."""

    def is_shadowed_by(self, folder: str) -> bool:
        """Whether a file in `folder` would have changed what was preloaded, had it been there."""
        return False

    def loaded_modules_in(self, folder: str) -> list[str]:
        """Those of the packages in `folder` that are loaded already from somewhere else."""
        return []

    def find_new_packages(self) -> None:
        """The session's extra packages have changed."""

    def help_for(self, code: str, cursor: int) -> str:
        """The help for the name at the cursor, or nothing."""
        return ""

    def enter(self, request: dict[str, Any]) -> None:
        """In the sandbox, before any cell: become a new process."""

    def rehearse(self, path: Path) -> None:
        """Go through the motions of a cell."""

    def add_tool(self, name: str, description: str) -> None:
        """Make one of the host's tools callable from cells."""
        raise NotImplementedError

    def run_cell(self, cell: Cell) -> Outcome:
        """Run a cell, calling `started` first."""
        raise NotImplementedError

    def prepare_save(self, attempt: Attempt) -> steps.SaveState:
        """Do what only the kernel itself can. What this returns then writes the state, in a fork."""
        attempt.left_out["every variable"] = "this language's state cannot be saved"
        return lambda _: steps.SavedState({})

    def restore_state(self, part: Part, journal: Journal, lost: dict[str, str]) -> None:
        """In a new kernel. Whatever cannot be loaded goes in `lost`, with the reason."""

    def own_pids(self) -> list[int]:
        """The processes that no cell has started. Under bubblewrap, the supervisor is out of sight."""
        return [os.getpid(), os.getppid()]

    def after_reply(self) -> None:
        """Get ready for the next cell, while the host is busy with the last one's result."""

    def set_variables(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        time.tzset()

    @contextlib.contextmanager
    def variables_for_one_cell(self, variables: dict[str, str]) -> Iterator[None]:
        earlier = process_state.variables()
        self.set_variables(variables)
        try:
            yield
        finally:
            for name in variables:
                os.environ.pop(name, None)
            were_set = (name for name in map(os.fsencode, variables) if name in earlier)
            self.set_variables({os.fsdecode(name): os.fsdecode(earlier[name]) for name in were_set})

    def start_in(self, folder: str) -> None:
        """Before the first cell, in place of the workspace."""
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
        self.set_variables({"PWD": folder})

    def started(self) -> None:
        """Tell the host that signals will now reach the cell."""
        with self.streams.lock:
            self.streams.mark(cell_begins=True)

    def display(self, data: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        self.send_response(self.iopub_socket, "display_data", {"data": data, "metadata": metadata or {}})  # type: ignore[no-untyped-call]

    def serve(self, request: dict[str, Any]) -> NoReturn:
        shell, iopub, self.position = request["descriptors"][:3]
        self.streams = self._messages.streams = Streams(request["token"])
        for number in (signal.SIGINT, REPORT_POSITION):
            signal.signal(number, lambda *_: None)  # SIG_IGN would be passed on to child processes.
        context = zmq.Context()
        socket = context.socket(zmq.PAIR)
        self.iopub_socket = context.socket(zmq.PAIR)
        data_folders.set_variables()
        self.enter(request)
        gc.freeze()
        _bind(self.iopub_socket, iopub)
        _bind(socket, shell)  # Last, as its handshake tells the host that the kernel is up.
        while True:
            message = self._messages.receive(socket)
            self.set_parent([], message)  # type: ignore[no-untyped-call]
            self.streams.repair()
            _run_handler(self.shell_handlers[message["header"]["msg_type"]](socket, [], message))

    async def rehearsal_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """A fork copies each page that it first writes to. An idle spare has time for that, and a cell has not."""
        _REHEARSAL_FILE.write_text(self.rehearsal)
        self.rehearse(_REHEARSAL_FILE)
        _REHEARSAL_FILE.unlink()
        usage.has_busy_process()
        usage.disk_is_full()
        self.send_response(stream, "rehearsal_reply", {})  # type: ignore[no-untyped-call]

    async def shadow_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """Before the first cell: would the workspace's files have changed what was preloaded?"""
        reply = {"is_shadowed": self.is_shadowed_by(WORKSPACE)}
        self.send_response(stream, "shadow_reply", reply)  # type: ignore[no-untyped-call]

    async def replaced_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        reply = {"modules": self.loaded_modules_in(parent["content"]["folder"])}
        self.send_response(stream, "replaced_reply", reply)  # type: ignore[no-untyped-call]

    async def limits_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """Another language's kernel has failed to start."""
        self.send_response(stream, "limits_reply", {"limits": self._limits_reached(failed=True)})  # type: ignore[no-untyped-call]

    async def snapshot_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        if "variables" in parent["metadata"]:
            self._set_up(parent["metadata"])
        report = steps.take_step(self, parent["content"])
        self.streams.flush()
        self.streams.repair()
        self.send_response(stream, "snapshot_reply", report)  # type: ignore[no-untyped-call]

    async def inspect_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        try:
            text = self.help_for(parent["content"]["code"], parent["content"]["cursor_pos"])
        except Exception as error:  # Not worth the session's variables.
            self.faults.append(f"Inspection failed ({type(error).__name__})")
            text = ""
        self.send_response(stream, "inspect_reply", {"text": text})  # type: ignore[no-untyped-call]

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        code = parent["content"]["code"]
        metadata = parent["metadata"]
        if "variables" in metadata:
            self._set_up(metadata)
        path = cell_file.store(metadata["file"], code)
        for_script = (metadata["args"], metadata["has_stdin"], metadata["script"])
        for_values = (metadata["table_cells"], metadata["imitates_e2b"])
        cell = Cell(code, path, metadata["number"], metadata["last"], *for_script, *for_values)
        self._follow_packages()
        os.ftruncate(self.position, 0)
        with (
            standard_input.redirected() if cell.has_stdin else contextlib.nullcontext(),
            self.variables_for_one_cell(metadata["env"]) if metadata["env"] else contextlib.nullcontext(),
        ):
            self.descriptor_reserve.is_needed = not cell.is_last
            outcome = self.run_cell(cell)
            self.descriptor_reserve.release()
        if os.path.exists(FAILED_INSTALL):
            outcome.lacks_package = True
            with contextlib.suppress(OSError):
                os.unlink(FAILED_INSTALL)
        if cell.is_last:
            usage.wait_for_busy_processes()
        outcome.limits += self._limits_reached(failed=outcome.exit_code != 0)
        reply = vars(outcome) | {"status": "error" if outcome.exit_code else "ok", "faults": self.faults}
        self.send_response(stream, "execute_reply", reply)  # type: ignore[no-untyped-call]
        self.faults = []
        if not cell.is_last:
            self.after_reply()

    def _follow_packages(self) -> None:
        """The host puts a set of packages in force by changing a link."""
        sets = [os.readlink(link) if os.path.islink(link) else os.path.exists(link) for link in (PACKAGES, R_PACKAGES)]
        if sets != self._package_sets:
            self._package_sets = sets
            data_folders.set_variables()
            self.find_new_packages()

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
        except Exception as error:  # Not worth the session's variables.
            self.faults.append(f"Completion failed ({type(error).__name__})")
            self.send_response(stream, "complete_reply", {"status": "ok", "matches": []})  # type: ignore[no-untyped-call]

    def _set_up(self, setup: dict[str, Any]) -> None:
        """With the first cell or a restored state: what was not known when this kernel was made as a spare."""
        if setup["certificates"]:
            Path(CERTIFICATES).write_text(setup["certificates"])
        self.set_variables(setup["variables"])
        if setup.get("folder"):
            with contextlib.suppress(OSError):  # Another cell has put a file in its place.
                self.start_in(setup["folder"])
        for name, description in setup["tools"].items():
            self.add_tool(name, description)
        self._follow_packages()
        if not setup.get("last"):  # A call is never saved.
            self.variables_at_start = process_state.variables()

    def write_position(self, path: Path, line: int) -> None:
        os.ftruncate(self.position, 0)
        os.write(self.position, f'File "{path}", line {line}\n'.encode())


def load_kernel(language: str) -> CellKernel:
    kernel: CellKernel = importlib.import_module(f"{__package__}.{language}.kernel").create()
    bundle.stop()
    return kernel
