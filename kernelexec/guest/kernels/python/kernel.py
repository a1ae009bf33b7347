"""The Python kernel: ipykernel's, running each cell as a script that may also use what IPython adds."""

import atexit
import builtins
import contextlib
import errno
import faulthandler
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from IPython.core.error import UsageError
from IPython.utils.tokenutil import token_at_cursor

from ...constants import GUEST_FOLDER, PACKAGES, REPORT_POSITION, WORKSPACE
from .. import usage
from ..base import INTERRUPTED, Cell, CellKernel, Outcome
from ..snapshots.journal import Journal
from ..snapshots.parts import Part
from ..snapshots.steps import SaveState
from ..snapshots.worker import Attempt
from ..streams import set_aside
from . import script_end, tools, tracebacks
from .bursts import Bursts
from .libraries import Libraries
from .patches import FOR_SCRIPTS, e2b, listings, other_writers, standard_library
from .patches.matplotlib import show_open_figures
from .preloaded import modules_in
from .replaced_names import ReplacedNames
from .shell import ScriptShell
from .state import loading, saving

_FRAMES_ABOVE_A_CELL = 6  # From `enter`, which is as deep as a request's handler.


class PythonKernel(CellKernel, IPythonKernel):
    rehearsal = "print(*[str(n) for n in range(0)], end='')"
    trial_cell = "print(1)\n[1.5]"
    shell: Any

    def __init__(self) -> None:
        self.shell_class = ScriptShell
        filters = list(warnings.filters)
        super().__init__()
        atexit.unregister(self.shell.atexit_operations)
        warnings.filters[:] = filters  # type: ignore[index]
        # The threads that this warns of are libzmq's, which a script does not have.
        warnings.filterwarnings("ignore", r"This process \(pid=\d+\) is multi-threaded", DeprecationWarning)
        self._bursts: Bursts | None = None
        listings.patch()
        other_writers.patch(self._end_burst)
        self._libraries = Libraries(self._note_unfit_patch)
        self._on_interrupt: Any = signal.default_int_handler
        self._had_stdin = False
        self._cell_is_running = False
        self._is_past_deadline = False

    def _end_burst(self) -> None:
        if self._bursts:
            self._bursts.stop()

    def _note_unfit_patch(self, module: str, error: Exception) -> None:
        self.faults.append(f"The patch for {module} does not fit its version ({type(error).__name__})")

    def preload(self, libraries: list[str]) -> None:
        self._libraries.preload(libraries)
        with self._libraries.preloaded.hiding():
            self.shell.display_formatter.format([1.5, "warm"])
            traceback.format_exception(ValueError())

    def practise(self) -> None:
        self._libraries.practise()

    def is_shadowed_by(self, folder: str) -> bool:
        names = modules_in(folder)
        if folder == PACKAGES and os.path.exists(PACKAGES):
            names |= set(os.listdir(PACKAGES))  # A namespace package has no __init__.py.
            if not names.isdisjoint(sys.modules):
                return True
        return not names.isdisjoint(self._libraries.preloaded.sought)

    def loaded_modules_in(self, folder: str) -> list[str]:
        return sorted(filter(self._libraries.preloaded.get, modules_in(folder) - modules_in(PACKAGES)))

    def find_new_packages(self) -> None:
        sys.path_importer_cache.pop(PACKAGES, None)

    def help_for(self, code: str, cursor: int) -> str:
        name = token_at_cursor(code, cursor)
        return self.shell.object_inspect_text(name) if name and self.shell.object_inspect(name)["found"] else ""

    def enter(self, request: dict[str, Any]) -> None:
        self.shell.displayhook.pub_socket = self.shell.display_pub.pub_socket = self.iopub_socket
        for unsent_file in request["descriptors"][3:]:  # Only a host that outlives the kernel's death is given one.
            self._bursts = Bursts(self.streams, set_aside(unsent_file))
            os.close(unsent_file)
        self._libraries.make_fresh(request["cpus"])
        sys.path[:] = [path for path in sys.path if path != GUEST_FOLDER]
        sys.path.insert(0, WORKSPACE)
        own_frames = len(list(traceback.walk_stack(sys._getframe())))
        standard_library.discount_frames(own_frames + _FRAMES_ABOVE_A_CELL)
        signal.signal(REPORT_POSITION, self._on_deadline)
        faulthandler.register(REPORT_POSITION, self.position, all_threads=False, chain=True)
        self._replaced_names = ReplacedNames()

    def _on_deadline(self, *_: Any) -> None:
        """The host signals at the deadline, and once more if the cell has not stopped and will be killed."""
        self.streams.flush()
        if self._is_past_deadline and self._cell_is_running:
            script_end.flush_open_files()
        self._is_past_deadline = True

    def start_in(self, folder: str) -> None:
        super().start_in(folder)
        sys.path.insert(0, folder)

    def rehearse(self, path: Path) -> None:
        self._guarded(self.shell.run_source, self.rehearsal, str(path))
        self._guarded(show_open_figures)

    def add_tool(self, name: str, description: str) -> None:
        builtins.ToolError = tools.ToolError  # type: ignore[attr-defined]
        self.shell.user_ns[name] = tools.stub(name, description)
        self.shell.awaits_take_values = True

    def prepare_save(self, attempt: Attempt) -> SaveState:
        script_end.flush_open_files()
        return saving.Saving(self.shell, attempt).write

    def restore_state(self, part: Part, journal: Journal, lost: dict[str, str]) -> None:
        self._libraries.preloaded.give_way_to(modules_in(WORKSPACE))
        loading.Loading(self.shell, part, journal, lost).run()

    def run_cell(self, cell: Cell) -> Outcome:
        self._prepare_for(cell)
        with self._replaced_names:
            return self._run_to_end(cell)

    def _prepare_for(self, cell: Cell) -> None:
        path = str(cell.path)
        self.shell.user_ns.update(__file__=path, __loader__=SourceFileLoader("__main__", path))
        sys.argv = [path, *cell.args]
        if cell.has_stdin or self._had_stdin:  # The last one's buffer may hold what it did not read.
            sys.stdin = sys.__stdin__ = standard_library.open_stdin()  # type: ignore[misc]
        self._had_stdin = cell.has_stdin
        self.shell.values_formatter.table_cells = cell.table_cells
        self.shell.values_formatter.imitates_e2b = cell.imitates_e2b
        if cell.imitates_e2b:
            self._libraries.patch_further(e2b.PATCHES)
        if cell.is_script:
            self._libraries.patch_further(FOR_SCRIPTS)
        listings.hide(cell.path.name)
        self._libraries.preloaded.give_way_to(modules_in(WORKSPACE))
        self._is_past_deadline = False
        self._cell_is_running = True
        if self._bursts:
            self._bursts.watch()

    def _run_to_end(self, cell: Cell) -> Outcome:
        outcome = self._guarded(self._execute, cell)
        self._end_burst()
        self._cell_is_running = False
        if not self.streams.in_kernel:
            self._end_forked_child(outcome)
        if cell.is_script and outcome.traceback and sys.excepthook is sys.__excepthook__:
            self._guarded(_print_traceback, outcome.traceback)
        if cell.is_last and self._is_past_deadline:
            # The kill is near, so files come before figures, and nothing waits for threads.
            self._guarded(script_end.finish, self.shell.user_ns)
            self._guarded(show_open_figures)
            return outcome
        shown = self._guarded(show_open_figures)
        if cell.is_last:
            self._guarded(script_end.join_threads)
            self._guarded(script_end.finish, self.shell.user_ns)
        return outcome if outcome.exit_code else shown

    def _end_forked_child(self, outcome: Outcome) -> None:
        """The cell forked, and this is its child at the end of the script."""
        self._guarded(script_end.join_threads)
        self._guarded(script_end.finish, self.shell.user_ns)
        sys.stderr.write("".join(f"{line}\n" for line in outcome.traceback))
        self.streams.flush()
        os._exit(outcome.exit_code)

    def _execute(self, cell: Cell) -> None:
        self.descriptor_reserve.hold()
        self.started()
        if cell.is_script:
            with tools.making_every_call():
                self.shell.run_script(cell.code, str(cell.path))
            return
        with self.shell.cell_events(cell.code, cell.number), tools.making_every_call():
            self.shell.run_source(cell.code, str(cell.path))

    def _guarded(self, step: Callable[..., None], *arguments: Any) -> Outcome:
        """Run user code. Only in here does an interrupt raise, and the user's own handler apply."""
        resting_handler = signal.getsignal(signal.SIGINT)
        try:
            try:
                signal.signal(signal.SIGINT, self._on_interrupt)
                step(*arguments)
            finally:
                self._on_interrupt = signal.signal(signal.SIGINT, resting_handler)
        except SystemExit as request:
            if request.code is None or isinstance(request.code, int):
                return Outcome((request.code or 0) & 0xFF)
            self.streams.write_error(f"{request.code}\n".encode(errors="backslashreplace"))
            return Outcome(1)
        except BaseException as error:
            return _failure(error)
        return Outcome()


def _print_traceback(lines: tuple[str, ...]) -> None:
    print(*lines, sep="\n", file=sys.stderr)


def _failure(error: BaseException) -> Outcome:
    name = type(error).__name__
    message = tracebacks.message(error)
    lines = [f"UsageError: {message}"] if isinstance(error, UsageError) else tracebacks.user_traceback(error)
    sys.last_value = error
    if sys.excepthook is not sys.__excepthook__:
        with contextlib.suppress(BaseException):
            sys.excepthook(type(error), error, error.__traceback__)
            lines = [f"{name}: {message}"]
    outcome = Outcome(INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1, name, message, tuple(lines))
    # For a dotted name, the package itself is there.
    outcome.lacks_package = isinstance(error, ModuleNotFoundError) and "." not in (error.name or ".")
    if isinstance(error, OSError) and error.errno == errno.EMFILE and usage.has_used_all_descriptors():
        outcome.limits.append("open_files")
    if isinstance(error, OSError) and error.errno == errno.ENOSPC and usage.has_written_a_disk_full():
        outcome.limits.append("disk")
    return outcome


def create() -> PythonKernel:
    sys.modules["debugpy"] = None  # type: ignore[assignment]  # Slow to import, and no client debugs.
    kernel = PythonKernel()
    del sys.modules["debugpy"]
    return kernel
