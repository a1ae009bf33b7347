"""The IPython shell behind magics and rich displays, without the habits that scripts do not expect."""

import asyncio
import builtins
import contextlib
import linecache
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult

from ...constants import VALUES_FORM
from . import compiling
from .history import History
from .tracebacks import user_traceback
from .values import ValuesFormatter

_NO_INPUT = "it needs a person to type at it, and a cell's standard input is empty"
_NO_EDITOR = "it needs an editor"
_NO_CLIENT = "no other client can reach this kernel"
# The magics that cannot work in a sandbox, with the reason.
_UNAVAILABLE_MAGICS = {
    **dict.fromkeys(("debug", "pdb"), f"{_NO_INPUT}. Print the values that you need"),
    **dict.fromkeys(("edit", "ed", "recall", "rep"), _NO_EDITOR),
    **dict.fromkeys(("load", "loadpy"), f"{_NO_EDITOR}. Use %run or %pycat"),
    **dict.fromkeys(("connect_info", "qtconsole", "subshell"), _NO_CLIENT),
    "gui": "there is no screen",
}
_MODE_SWITCHES = ("pdb", "gui")  # A notebook goes on as well without them, so they fail nothing.
_DIRECTORY_MAGICS = ("cd", "pushd", "popd", "dhist", "reset")


class ScriptShell(ZMQInteractiveShell):
    def __init__(self, **options: Any) -> None:
        config = options["parent"].config
        config.HistoryManager.enabled = False  # Its database. `In` and `%history` work without one.
        config.Completer.use_jedi = False
        config.InteractiveShell.colors = "nocolor"
        config.InteractiveShell.cache_size = 0
        super().__init__(**options)  # type: ignore[no-untyped-call]
        for name in ("_", "__", "___"):
            self.user_ns.pop(name, None)
        self.set_hook("show_in_pager", _print_page, 0)  # type: ignore[no-untyped-call]
        self.history = History(self.history_manager)
        self.logger.log("", "")  # IPython makes it on first use, with imports that a workspace could shadow.
        self.values_formatter = ValuesFormatter(parent=self.display_formatter)
        formatter: Any = self.display_formatter
        formatter.formatters[VALUES_FORM] = self.values_formatter
        self.awaits_take_values = False
        self._loop: asyncio.AbstractEventLoop | None = None
        builtins.get_ipython = self.get_ipython  # type: ignore[attr-defined]

    def init_environment(self) -> None:
        """ipykernel would force colours on every program."""

    def init_user_ns(self) -> None:
        """Keep the history, and IPython's own exit and open, out of the cell's globals."""
        self.user_ns.update(__doc__=None, __annotations__={}, __cached__=None)
        self.user_ns.pop("__builtin__", None)

    def enable_gui(self, gui: Any = None) -> None:
        """There is no screen."""

    def enable_matplotlib(self, gui: Any = None) -> tuple[None, str]:
        """Figures are shown whatever `%matplotlib` asks for."""
        return None, "inline"

    def _find_with_lazy_load(self, type_: str, magic_name: str) -> Any:
        if magic_name in _UNAVAILABLE_MAGICS:
            refusal = f"%{magic_name} cannot work here: {_UNAVAILABLE_MAGICS[magic_name]}."
            if magic_name not in _MODE_SWITCHES:
                raise UsageError(refusal)
            return lambda _line: print(refusal, file=sys.stderr)
        if magic_name in _DIRECTORY_MAGICS:  # They look for this among the globals.
            self.user_ns.setdefault("_dh", [Path.cwd()])
        return super()._find_with_lazy_load(type_, magic_name)

    @contextlib.contextmanager
    def cell_events(self, code: str, number: int) -> Iterator[None]:
        """Around a cell: add it to the history, and tell extensions such as autoreload."""
        info = ExecutionInfo(code, True, False, True, None)
        info.transformed_cell = code
        result = self.last_execution_result = ExecutionResult(info)
        result.execution_count = number
        self.execution_count = number + 1  # As in IPython, where it is the number of the next cell.
        self.history.add_input(code, number)
        self.logger.log(code, code)  # For %logstart.
        self.events.trigger("pre_execute")
        self.events.trigger("pre_run_cell", info)
        try:
            yield
        except BaseException as error:
            result.error_in_exec = error
            raise
        finally:
            self.last_execution_succeeded = result.success
            self.events.trigger("post_execute")
            self.events.trigger("post_run_cell", result)

    def run_cell(self, raw_cell: str, *_: Any, **__: Any) -> ExecutionResult:
        """For magics such as `%%capture`. IPython's own would report an error, and then succeed."""
        self.run_source(raw_cell, "<cell magic>")
        return ExecutionResult(None)

    def run_script(self, code: str, path: str) -> None:
        _remember_lines(code, path)
        exec(compile(code, path, "exec", dont_inherit=True), self.user_ns)

    def run_source(self, code: str, path: str) -> None:
        _remember_lines(code, path)
        tree = compiling.parse(code, path, self.input_transformer_manager.transform_cell)
        if self.awaits_take_values:
            compiling.let_awaits_take_values(tree)
        if self.ast_transformers:
            tree = self.transform_ast(tree)  # type: ignore[no-untyped-call]
        steps = compiling.steps(tree, code, path, self.ast_node_interactivity)
        if any(step.awaits for step in steps):
            self._run_on_loop(steps)
            return
        for step in steps:
            with self._showing_values(step):
                self.show_value(eval(step.code, self.user_ns))

    def _run_on_loop(self, steps: list[compiling.Step]) -> None:
        async def run_steps() -> None:
            for step in steps:
                with self._showing_values(step):
                    value = eval(step.code, self.user_ns)
                    self.show_value(await value if step.awaits else value)

        # One loop serves the session, so that tasks and connections last between cells.
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(run_steps())
        try:
            self._loop.run_until_complete(task)
        finally:
            if not task.done():
                task.cancel()
                self._loop.run_until_complete(asyncio.wait([task]))
            elif not task.cancelled():
                task.exception()  # It is being raised, so asyncio need not log it.

    @contextlib.contextmanager
    def _showing_values(self, step: compiling.Step) -> Iterator[None]:
        if not step.shows_each_value:
            yield
            return
        usual_hook: Callable[[object], Any] = sys.displayhook
        sys.displayhook = self.show_value
        try:
            yield
        finally:
            sys.displayhook = usual_hook

    def show_value(self, value: Any) -> None:
        if value is None:
            return
        data, metadata = self.display_formatter.format(value)  # type: ignore[union-attr]
        self.history.add_output(value, data.get("text/plain", ""))
        if self.last_execution_result:
            self.last_execution_result.result = value
        hook: Any = self.displayhook
        hook.start_displayhook()
        hook.write_output_prompt()
        hook.write_format_data(data, metadata)
        hook.finish_displayhook()

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        """For `%tb`, and for errors that IPython reports and carries on from, such as a failing `_repr_html_`."""
        error = (exc_tuple or sys.exc_info())[1] or getattr(sys, "last_value", None)
        if error:
            print(*user_traceback(error), sep="\n", file=sys.stderr)

    def system(self, cmd: str) -> None:
        """`!command`, on the cell's own pipes instead of a terminal."""
        sys.stdout.flush()
        command = self.var_expand(cmd, depth=1)  # type: ignore[no-untyped-call]
        self.user_ns["_exit_code"] = subprocess.call(["bash", "-c", command])


def _remember_lines(code: str, path: str) -> None:
    """So that tracebacks outlive the file."""
    linecache.cache[path] = (len(code), None, code.splitlines(keepends=True), path)


def _print_page(_shell: ScriptShell, data: Any, **_: Any) -> None:
    print(data["text/plain"] if isinstance(data, dict) else data)
