"""The Python kernel: ipykernel's, running each cell as a script that may also use what IPython adds."""

import ast
import asyncio
import atexit
import builtins
import contextlib
import faulthandler
import inspect
import linecache
import os
import signal
import sys
import traceback
import types
import warnings
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from IPython.core.error import UsageError

from ..supervisor import PACKAGES, REPORT_POSITION
from . import figures, python_exit, python_libraries, python_tools
from .base import CellKernel, Outcome
from .python_shell import ScriptShell, user_traceback


class PythonKernel(CellKernel, IPythonKernel):
    suffix = ".py"
    rehearsal = "print(*[str(n) for n in range(0)], end='')"
    shell: Any

    def __init__(self) -> None:
        self.shell_class = ScriptShell
        filters = list(warnings.filters)
        super().__init__()
        atexit.unregister(self.shell.atexit_operations)
        warnings.filters[:] = filters  # type: ignore[index]
        # The threads that this warns of are libzmq's, which a script does not have.
        warnings.filterwarnings("ignore", r"This process \(pid=\d+\) is multi-threaded", DeprecationWarning)
        builtins.get_ipython = self.shell.get_ipython  # type: ignore[attr-defined]
        python_libraries.adapt_on_import()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._on_interrupt: Any = signal.default_int_handler

    def preload(self, libraries: list[str]) -> None:
        python_libraries.preload(libraries)
        self.shell.display_formatter.format([1.5, "warm"])
        traceback.format_exception(ValueError())

    def enter(self, request: dict[str, Any]) -> None:
        self.shell.displayhook.pub_socket = self.shell.display_pub.pub_socket = self.iopub_socket
        python_libraries.make_fresh(request["cpus"])
        sys.path[:] = [path for path in sys.path if path != "/opt/kernelexec"]
        sys.path[:0] = ["/work", *([PACKAGES] if os.listdir(PACKAGES) and PACKAGES not in sys.path else [])]
        sys.path_importer_cache.pop(PACKAGES, None)
        _discount_own_frames()
        signal.signal(REPORT_POSITION, lambda *_: self.streams.flush())
        faulthandler.register(REPORT_POSITION, self.position, all_threads=False, chain=True)

    def rehearse(self, path: Path) -> None:
        self._guarded(self.run_code, self.rehearsal, str(path))
        self._guarded(self._show_what_is_left)

    def add_tool(self, name: str, description: str) -> None:
        builtins.ToolError = python_tools.ToolError  # type: ignore[attr-defined]
        self.shell.user_ns[name] = python_tools.stub(name, description)

    def run_cell(self, path: Path, code: str, last: bool) -> Outcome:
        shell = self.shell
        shell.user_ns.update(__file__=str(path), __loader__=SourceFileLoader("__main__", str(path)))
        sys.argv = [str(path)]
        shell.execution_count += 1
        outcome = self._guarded(self._execute, path, code)
        if self.streams.in_kernel:
            shown = self._guarded(self._show_what_is_left)
            outcome = outcome if outcome.exit_code else shown
        if last or not self.streams.in_kernel:
            self._guarded(python_exit.end_script, shell)
        if not self.streams.in_kernel:  # The cell forked, and this is its child at the end of the script.
            sys.stderr.write("".join(f"{line}\n" for line in outcome.traceback))
            self.streams.flush()
            os._exit(outcome.exit_code)
        return outcome

    def _guarded(self, step: Any, *arguments: Any) -> Outcome:
        """Run user code. Only in here does an interrupt raise, and the user's own handler apply."""
        resting = signal.getsignal(signal.SIGINT)
        try:
            try:
                signal.signal(signal.SIGINT, self._on_interrupt)
                step(*arguments)
            finally:
                self._on_interrupt = signal.signal(signal.SIGINT, resting)
        except SystemExit as exit_:
            if exit_.code is None or isinstance(exit_.code, int):
                return Outcome((exit_.code or 0) & 0xFF)
            self.streams.write_error(f"{exit_.code}\n".encode(errors="backslashreplace"))
            return Outcome(1)
        except BaseException as error:
            return _failure(error)
        return Outcome()

    def _execute(self, path: Path, code: str) -> None:
        self.started()
        self.shell.events.trigger("pre_execute")
        self.run_code(code, str(path))

    def run_code(self, code: str, path: str) -> None:
        # Kept in memory too, so that tracebacks outlive the file.
        linecache.cache[path] = (len(code), None, code.splitlines(keepends=True), path)
        statements, last_value = _compile(code, path, self.shell)
        self._evaluate(statements)
        if last_value and (value := self._evaluate(last_value)) is not None:
            self.shell.show_value(value)

    def _evaluate(self, code: Any) -> Any:
        value = eval(code, self.shell.user_ns)
        if not code.co_flags & inspect.CO_COROUTINE:
            return value
        # One loop serves the session, so that tasks and connections last between cells.
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(value)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.done():
                task.cancelled() or task.exception()  # It is being raised, so asyncio need not log it.
            else:
                task.cancel()
                self._loop.run_until_complete(asyncio.wait([task]))

    def _show_what_is_left(self) -> None:
        figures.show_the_rest()
        self.shell.events.trigger("post_execute")


def _discount_own_frames() -> None:
    """Give a cell as deep a recursion as a script has."""
    get_limit, set_limit = sys.getrecursionlimit, sys.setrecursionlimit
    own = len(list(traceback.walk_stack(sys._getframe()))) + 5  # And those between here and a cell.
    set_limit(get_limit() + own)
    sys.getrecursionlimit = lambda: get_limit() - own
    sys.setrecursionlimit = lambda limit: set_limit(min(limit + own, 2**31 - 1))


def _compile(code: str, path: str, shell: ScriptShell) -> list[types.CodeType | None]:
    """The cell's statements, then its last expression or None. Valid Python is never rewritten."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        tree = compile(code, path, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    except SyntaxError:
        translated = shell.input_transformer_manager.transform_cell(code)
        if "get_ipython()" not in translated and not code.lstrip("\n")[:1].isspace():
            raise
        blank_lines = code[: len(code) - len(code.lstrip())].count("\n")
        tree = None
    if tree is None:
        tree = compile(
            "\n" * blank_lines + translated, path, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True
        )
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or _is_silenced(code, last):
        return [compile(tree, path, "exec", flags, dont_inherit=True), None]
    tree.body.pop()
    statements = compile(tree, path, "exec", flags, dont_inherit=True)
    return [statements, compile(ast.Expression(last.value), path, "eval", flags, dont_inherit=True)]


def _is_silenced(code: str, last: ast.Expr) -> bool:
    line = "".join(code.split("\n")[(last.end_lineno or 1) - 1 :][:1])
    return line.encode()[last.end_col_offset :].lstrip().startswith(b";")


def _failure(error: BaseException) -> Outcome:
    name, message = type(error).__name__, "<unprintable>"
    with contextlib.suppress(Exception):
        message = str(error)
    lines = [f"UsageError: {message}"] if isinstance(error, UsageError) else user_traceback(error)
    sys.last_value = error
    if sys.excepthook is not sys.__excepthook__:
        with contextlib.suppress(BaseException):
            sys.excepthook(type(error), error, error.__traceback__)
            lines = [f"{name}: {message}"]
    return Outcome(130 if isinstance(error, KeyboardInterrupt) else 1, name, message, tuple(lines))


def create() -> PythonKernel:
    sys.modules["debugpy"] = None  # type: ignore[assignment]  # Slow to import, and no client debugs.
    kernel = PythonKernel()
    del sys.modules["debugpy"]
    return kernel
