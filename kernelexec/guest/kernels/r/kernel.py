"""The R kernel, on rpy2. Its outputs are IRkernel's, and its evaluation is Rscript's.

Each top-level expression is evaluated from here with no R frame above it. `sys.nframe()`, `on.exit`,
deferred warnings and the call in an error are then what they are in a script.
"""

import ctypes
import json
import os
import signal
from pathlib import Path
from typing import Any
from unittest import mock

from ...supervisor import REPORT_POSITION
from ..base import Cell, CellKernel, Outcome
from ..streams import write_all
from . import pages

_R_HOME = "/usr/lib/R"
_LONGEST_VALUE = 1 << 20
_STDOUT = 0


class RKernel(CellKernel):
    rehearsal = "invisible(NULL)"
    implementation = "kernelexec-r"
    banner = "R"
    language_info = {"name": "R", "mimetype": "text/x-r-source", "file_extension": ".r"}  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__()
        self._captured: bytearray | None = None
        self._printing_warnings = False
        self._start_r()
        self._library = self._r.baseenv["new.env"](parent=self._r.baseenv[".BaseNamespaceEnv"])
        self._publisher = self._library["publish"] = self._r.rternalize(self._publish)  # R's is a weak hold.
        self._library["pages"] = self._r.StrSexpVector([str(pages.FOLDER)])
        for name in ("cells.R", "displays.R", "plots.R", "preloaded.R", "tools.R"):
            self._r.baseenv["sys.source"](str(Path(__file__).with_name(name)), self._library)
        self._pages = pages.Pages(lambda page: [Path(name) for name in self._library["saved_copy"](page)])
        self._warnings_call = self._library["warnings_call"]()

    def _start_r(self) -> None:
        os.environ["R_HOME"] = _R_HOME
        os.environ.update(
            {f"R_{name.upper()}_DIR": f"{_R_HOME}/{name}" for name in ("share", "include", "doc")}
        )
        # To learn a library path and variables that the image does not need, rpy2 would run Rscript twice.
        with mock.patch("rpy2.situation.r_ld_library_path_from_subprocess", return_value=""):
            from rpy2 import rinterface
            from rpy2.rinterface_lib import embedded, openrlib
        self._r, self._api, self._ffi = rinterface, openrlib.rlib, openrlib.ffi
        options = [
            self._ffi.new("char[]", text) for text in (b"R", b"--no-echo", b"--no-restore", b"--no-save")
        ]
        # Started here instead of by rpy2, R keeps its own signal handlers and its check on the C stack.
        self._api.Rf_initialize_R(len(options), options)
        self._api.R_Interactive = False
        self._api.setup_Rmainloop()
        self._on_interrupt = ctypes.create_string_buffer(256)
        ctypes.CDLL(None).sigaction(signal.SIGINT, None, self._on_interrupt)
        embedded._setinitialized()
        rinterface._rinterface._register_external_symbols()
        rinterface._post_initr_setup()
        self._libr = ctypes.CDLL(f"{_R_HOME}/lib/libR.so")
        # Only the cell's own code may be interrupted: rpy2 would turn an interrupt into an exception here.
        self._suspended = ctypes.c_int.in_dll(self._libr, "R_interrupts_suspended")
        self._suspended.value = True

    def preload(self, libraries: list[str]) -> None:
        self._library["preload"](self._r.StrSexpVector(libraries))

    def enter(self, request: dict[str, Any]) -> None:
        self._console = self._ffi.callback("void(char *, int, int)", self._write, onerror=lambda *_: None)
        self._api.R_Outputfile = self._api.R_Consolefile = self._api.ptr_R_WriteConsole = self._ffi.NULL
        self._api.ptr_R_WriteConsoleEx = self._console
        ctypes.CDLL(None).sigaction(signal.SIGINT, self._on_interrupt, None)
        signal.signal(REPORT_POSITION, signal.SIG_IGN)  # The line is written before each expression.
        signal.signal(signal.SIGPIPE, lambda *_: None)  # Python ignores it, and so would R's children.
        ctypes.CDLL(None).srand(int.from_bytes(os.urandom(3)))  # tempfile() draws on this.
        pages.FOLDER.mkdir(exist_ok=True)
        for left_over in pages.FOLDER.iterdir():  # By an earlier kernel of the session.
            left_over.unlink()
        pages.let_forks_draw()
        self._library["enter"](int.from_bytes(os.urandom(4)) >> 1)

    def rehearse(self, path: Path) -> None:
        self._top_level("parse_call", str(path))
        self._top_level("expression_call", 1)
        self._library["rehearse"]()
        self._top_level("end_call", False, True)

    def add_tool(self, name: str, description: str) -> None:
        self._library["add_tool"](name)

    def _write(self, text: Any, length: int, stream: int) -> None:
        data = self._ffi.unpack(text, length)
        if stream != _STDOUT:
            if not (self._printing_warnings and data == b"In addition: "):
                self.streams.write_error(data)
        elif self._captured is None:
            write_all(1, data)
        else:
            self._captured += data
            if len(self._captured) > _LONGEST_VALUE:
                write_all(1, self._captured)
                self._captured = None

    def _publish(self, kind: Any, content: Any) -> Any:
        if kind[0] == "pages":
            self._show_pages()
        else:
            self.send_response(self.iopub_socket, kind[0], json.loads(content[0]))  # type: ignore[no-untyped-call]
        return kind

    def _show_pages(self) -> None:
        if self.streams.in_kernel:  # A forked worker has no way to send them.
            for bundle in self._pages.finished():
                self.display(bundle)

    def _top_level(self, step: str, *arguments: Any, scope: Any = None) -> bool:
        """Evaluate the call that `step` makes, as R's own prompt would. False if it failed."""
        call, failed = self._library[step](*arguments), self._ffi.new("int *")
        self._suspended.value = False
        self._api.R_tryEval(
            call.__sexp__._cdata, (self._r.globalenv if scope is None else scope).__sexp__._cdata, failed
        )
        self._suspended.value = True
        return not failed[0]

    def _print_value(self) -> bool:
        self._captured = bytearray()
        printed = self._top_level("print_call", scope=self._library["printing"])
        text, self._captured = self._captured, None
        self._show_pages()
        if text:
            forms = self._library["printing"]["forms"] if printed and self._top_level("forms_call") else ()
            bundle = dict(zip(forms.names, forms, strict=True)) if len(forms) else {}  # type: ignore[union-attr]
            self.display({"text/plain": text.decode(errors="replace").removesuffix("\n"), **bundle})
        return printed

    def _print_warnings(self) -> None:
        self._printing_warnings = True
        self._api.R_tryEval(
            self._warnings_call.__sexp__._cdata, self._r.globalenv.__sexp__._cdata, self._ffi.new("int *")
        )
        self._printing_warnings = False

    def run_cell(self, cell: Cell) -> Outcome:
        path, last = cell.path, cell.is_last
        words = [b"R", b"--no-echo", b"--no-restore", b"--file=" + bytes(path)]  # As Rscript would have them.
        self._libr.R_set_command_line_arguments(len(words), (ctypes.c_char_p * len(words))(*words))
        self._api.R_interrupts_pending = 0
        self.started()
        state = self._library["cell"]
        ok = self._top_level("parse_call", str(path))
        for index, line in enumerate(list(state["lines"]) if ok else (), 1):
            self.write_position(path, line)
            ok = self._top_level("expression_call", index)
            if ok and state["visible"][0]:
                ok = self._print_value()
            self._print_warnings()
            if not (ok := ok or self._library["carries_on"]()[0]):
                break
        self._api.R_interrupts_pending = 0
        outcome = Outcome() if ok else self._failure()
        self._top_level("end_call", last, ok)
        if last:
            self._api.R_RunExitFinalizers()
        return outcome

    def _failure(self) -> Outcome:
        code, message, *lines = self._library["failure"]()
        lacks_package = self._library["lacks_package"]()[0]
        return Outcome(int(code), "ERROR", message, tuple(lines), lacks_package=lacks_package)

    def after_reply(self) -> None:
        for name in self._library["restore_last_page"]():
            self._pages.note_restored(name)

    async def do_complete(self, code: str, cursor_pos: int) -> dict[str, Any]:
        word, *matches = self._library["complete"](code[:cursor_pos].rpartition("\n")[2])
        place = {"cursor_start": cursor_pos - len(word), "cursor_end": cursor_pos}
        return {"status": "ok", "matches": matches, "metadata": {}, **place}


def create() -> RKernel:
    return RKernel()
