"""The R kernel. Its outputs are IRkernel's, and its evaluation is Rscript's. The .R files are its other half."""

import functools
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from ...constants import R_PACKAGES, REPORT_POSITION, VALUES_FORM
from ..base import Cell, CellKernel, Outcome
from ..inspection import name_at
from ..snapshots.journal import Journal
from ..snapshots.parts import Part
from ..snapshots.steps import SaveState
from ..snapshots.worker import Attempt
from ..streams import write_all
from . import pages, state
from .embedding import EmbeddedR

_SOURCES = ("cells.R", "displays.R", "tables.R", "plots.R", "patches.R", "preloaded.R", "tools.R", "state.R")
_CALLED_OFTEN = ("next_expression_call", "is_visible", "print_call", "forms_call")
_LONGEST_VALUE = 1 << 20  # A value that prints more is stdout instead of a display.
_LARGEST_SEED = 2**31 - 1


class RKernel(CellKernel):
    rehearsal = "invisible(NULL)"
    trial_cell = "1.5"
    implementation = "kernelexec-r"
    banner = "R"
    language_info = {"name": "R", "mimetype": "text/x-r-source", "file_extension": ".r"}  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__()
        self._printed_value: bytearray | None = None  # What a value has printed, while it does.
        self._is_printing_warnings = False
        self._r = EmbeddedR()
        rinterface = self._r.rinterface
        base = rinterface.baseenv
        self._publisher = rinterface.rternalize(self._publish)  # R's own hold on it is a weak one.
        # The environment of the .R files. A cell cannot see it, and it does not see a cell's globals.
        self._helpers = base["new.env"](parent=base[".BaseNamespaceEnv"])
        self._helpers["publish"] = self._publisher
        self._helpers["pages"] = rinterface.StrSexpVector([str(pages.FOLDER)])
        self._helpers["values_form"] = rinterface.StrSexpVector([VALUES_FORM])
        for name in _SOURCES:
            base["sys.source"](str(Path(__file__).with_name(name)), self._helpers)
        self._pages = pages.Pages(lambda page: [Path(name) for name in self._helpers["saved_copy"](page)])
        self._warnings_call = self._helpers["warnings_call"]()
        self._printing = self._helpers["printing"]
        self._calls = {name: base["call"](name) for name in _CALLED_OFTEN}

    def preload(self, libraries: list[str]) -> None:
        self._helpers["preload"](self._r.rinterface.StrSexpVector(libraries))

    def warm_up(self) -> None:
        super().warm_up()
        with tempfile.NamedTemporaryFile("w") as file:
            print(self.rehearsal, file=file, flush=True)
            self._rehearse_expression(file.name)
        self._r.prepare_for_forks(self._helpers["samples"])

    def find_new_packages(self) -> None:
        self._helpers["add_library"](f"{R_PACKAGES}/lib/R/library")

    def help_for(self, code: str, cursor: int) -> str:
        return "\n".join(self._helpers["help_for"](name_at(code, cursor, r"[\w.:]+")))

    def enter(self, request: dict[str, Any]) -> None:
        self._r.enter_fork(self._write)
        signal.signal(REPORT_POSITION, signal.SIG_IGN)  # The line is written before each expression.
        signal.signal(signal.SIGPIPE, lambda *_: None)  # Python ignores it, and so would R's children.
        pages.prepare()
        self._helpers["enter"](int.from_bytes(os.urandom(4)) % _LARGEST_SEED)

    def rehearse(self, path: Path) -> None:
        self._rehearse_expression(str(path))
        self._evaluate("end_call", False, True)

    def _rehearse_expression(self, path: str) -> None:
        self._evaluate("parse_call", path)
        self._take_step("next_expression_call")
        self._helpers["rehearse"]()

    def add_tool(self, name: str, description: str) -> None:
        self._helpers["add_tool"](name)

    def prepare_save(self, attempt: Attempt) -> SaveState:
        self._helpers["flush_connections"]()
        return functools.partial(state.save, self._helpers)

    def restore_state(self, part: Part, journal: Journal, lost: dict[str, str]) -> None:
        state.restore(self._helpers, part, journal, lost)

    def run_cell(self, cell: Cell) -> Outcome:
        arguments = [b"--args", *map(str.encode, cell.args)] if cell.args else []  # As Rscript would have them.
        self._r.set_command_line([b"R", b"--no-echo", b"--no-restore", b"--file=" + bytes(cell.path), *arguments])
        self._helpers["cell"]["is_script"] = self._r.rinterface.BoolSexpVector([cell.is_script])
        self._helpers["cell"]["table_cells"] = self._r.rinterface.IntSexpVector([cell.table_cells])
        self._r.forget_interrupts()
        self.started()
        is_parsed = self._evaluate("parse_call", str(cell.path))
        is_ok = is_parsed and self._run_expressions(cell)
        self.descriptor_reserve.release()
        self._r.forget_interrupts()
        outcome = Outcome() if is_ok else self._failure()
        if cell.is_script and not is_parsed:  # Only Rscript itself runs as far as a syntax error, and words it so.
            outcome.exit_code = subprocess.call(["Rscript", cell.path, *cell.args])
        elif cell.is_script and not is_ok:
            self.streams.write_error(b"Execution halted\n")
        self._evaluate("end_call", cell.is_last, is_ok)
        if cell.is_last:
            self._r.run_exit_finalizers()
        return outcome

    def after_reply(self) -> None:
        for name in self._helpers["restore_last_page"]():
            self._pages.note_restored(name)

    def _evaluate(self, helper: str, *arguments: Any) -> bool:
        """Evaluate the call that `helper` makes. False if it failed."""
        return self._r.evaluate(self._helpers[helper](*arguments))

    def _take_step(self, helper: str, scope: Any = None) -> bool:
        """The same, for a helper that is needed for each expression."""
        return self._r.evaluate_result_of(self._calls[helper], self._helpers, scope)

    def _run_expressions(self, cell: Cell) -> bool:
        self.descriptor_reserve.hold()
        for line in list(self._helpers["cell"]["lines"]):
            self.write_position(cell.path, line)
            is_ok = self._take_step("next_expression_call")
            if is_ok and self._r.is_true(self._calls["is_visible"], self._helpers):
                is_ok = self._take_step("print_call", self._printing) if cell.is_script else self._print_value()
            self._print_warnings()
            if not (is_ok or self._helpers["carries_on"]()[0]):
                return False
        return True

    def _print_value(self) -> bool:
        self._printed_value = bytearray()
        is_ok = self._take_step("print_call", self._printing)
        text = self._printed_value
        self._printed_value = None
        self._show_pages()
        if text:
            bundle = {"text/plain": text.decode(errors="replace").removesuffix("\n")}
            forms: Any = self._printing["forms"] if is_ok and self._take_step("forms_call") else ()
            if len(forms):
                bundle.update(zip(forms.names, forms, strict=True))
            self.display(bundle)
        return is_ok

    def _print_warnings(self) -> None:
        self._is_printing_warnings = True
        self._r.evaluate(self._warnings_call, interruptible=False)
        self._is_printing_warnings = False

    def _failure(self) -> Outcome:
        code, message, *lines = self._helpers["failure"]()
        lacks_package = self._helpers["lacks_package"]()[0]
        return Outcome(int(code), "ERROR", message, tuple(lines), lacks_package=lacks_package)

    def _write(self, data: bytes, is_error: bool) -> None:
        if is_error:
            # R prints deferred warnings as if after an error.
            if not (self._is_printing_warnings and data == b"In addition: "):
                self.streams.write_error(data)
        elif self._printed_value is None:
            write_all(1, data)
        else:
            self._printed_value += data
            if len(self._printed_value) > _LONGEST_VALUE:
                write_all(1, self._printed_value)
                self._printed_value = None

    def _publish(self, kind: Any, content: Any) -> Any:
        """Called from R, with "pages" or with a message's type and JSON."""
        if kind[0] == "pages":
            self._show_pages()
        else:
            self.send_response(self.iopub_socket, kind[0], json.loads(content[0]))  # type: ignore[no-untyped-call]
        return kind

    def _show_pages(self) -> None:
        if self.streams.in_kernel:  # A forked worker has no way to send them.
            for bundle in self._pages.finished():
                self.display(bundle)

    async def do_complete(self, code: str, cursor_pos: int) -> dict[str, Any]:
        line = code[:cursor_pos].rpartition("\n")[2]
        word, *matches = self._helpers["complete"](line)
        place = {"cursor_start": cursor_pos - len(word), "cursor_end": cursor_pos}
        return {"status": "ok", "matches": matches, "metadata": {}, **place}


def create() -> RKernel:
    return RKernel()
