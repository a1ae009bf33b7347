"""The IPython shell behind magics and rich displays, without the habits that scripts do not expect."""

import os
import subprocess
import sys
import traceback
from typing import Any

from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.interactiveshell import ExecutionResult

_OWN_FOLDERS = ("/kernelexec_guest/", "/IPython/", "/ipykernel/")
_LONGEST_TRACEBACK = 200_000


class ScriptShell(ZMQInteractiveShell):
    def __init__(self, **options: Any) -> None:
        config = options["parent"].config
        config.HistoryManager.enabled = False
        config.Completer.use_jedi = False
        config.InteractiveShell.colors = "nocolor"
        config.InteractiveShell.cache_size = 0
        super().__init__(**options)  # type: ignore[no-untyped-call]
        del self.config["IPKernelApp"]  # tqdm takes it to mean that widgets can be shown.
        for name in ("_", "__", "___"):
            self.user_ns.pop(name, None)
        self.set_hook("show_in_pager", _print_page, 0)  # type: ignore[no-untyped-call]

    def init_environment(self) -> None:
        """ipykernel would force colours on every program."""

    def init_user_ns(self) -> None:
        """Keep In, Out, and IPython's own exit and open, out of the cell's globals."""
        self.user_ns.update(__doc__=None, __annotations__={}, __cached__=None)
        self.user_ns.pop("__builtin__", None)

    def enable_gui(self, gui: Any = None) -> None:
        """There is no screen."""

    def enable_matplotlib(self, gui: Any = None) -> tuple[None, str]:
        """Figures are shown whatever `%matplotlib` asks for."""
        return None, "inline"

    def run_cell(self, raw_cell: str, *_: Any, **__: Any) -> ExecutionResult:
        """For magics such as `%%capture`. IPython's own would report an error, and then succeed."""
        self.kernel.run_code(raw_cell, "<cell magic>")
        return ExecutionResult(None)

    def show_value(self, value: Any) -> None:
        data, metadata = self.display_formatter.format(value)  # type: ignore[union-attr]
        self.user_ns.setdefault("_", value)
        if self.user_ns["_"] is getattr(self, "_last_value", value):  # Unless the user has their own `_`.
            self.user_ns["_"] = self._last_value = value
        hook: Any = self.displayhook
        hook.start_displayhook()
        hook.write_output_prompt()
        hook.write_format_data(data, metadata)
        hook.finish_displayhook()

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        """For errors that IPython reports and carries on from, such as a failing `_repr_html_`."""
        if error := (exc_tuple or sys.exc_info())[1]:
            print(*user_traceback(error), sep="\n", file=sys.stderr)

    def system(self, cmd: str) -> None:
        """`!command`, on the cell's own pipes instead of a terminal."""
        sys.stdout.flush()
        self.user_ns["_exit_code"] = subprocess.call(["bash", "-c", self.var_expand(cmd, depth=1)])  # type: ignore[no-untyped-call]


def _print_page(_shell: ScriptShell, data: Any, **_: Any) -> None:
    print(data["text/plain"] if isinstance(data, dict) else data)


def user_traceback(error: BaseException) -> list[str]:
    """The traceback as Python prints it, less the kernel's frames."""
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        part = pending.pop()
        frames = [frame for frame in part.stack if not any(own in frame.filename for own in _OWN_FOLDERS)]
        while frames and frames[0].filename.startswith(os.path.dirname(os.__file__) + "/asyncio/"):
            del frames[0]
        part.stack[:] = frames
        pending += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    text = "".join(report.format())
    if len(text) > _LONGEST_TRACEBACK:
        half = _LONGEST_TRACEBACK // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters cut]\n{text[-half:]}"
    return text.rstrip("\n").split("\n")
