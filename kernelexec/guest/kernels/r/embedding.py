"""R inside this process, through rpy2. All that reaches into rpy2's or R's internals from Python is here.

Each top-level expression is evaluated with no R frame above it. `sys.nframe()`, `on.exit`, deferred
warnings and the call in an error are then what they are in a script.
"""

import ctypes
import os
import signal
from collections.abc import Callable
from typing import Any
from unittest import mock

from . import heap

_R_HOME = "/usr/lib/R"
# A workdir's .Rprofile would run in a spare, and only on the runtimes that do not fork.
_COMMAND_LINE = (b"R", b"--no-echo", b"--no-restore", b"--no-save", b"--no-init-file")
# R's own 64 MB, and 20 for what a template holds. With less room than a script has, a cell soon collects all the
# garbage, which copies every page of the template's heap.
_VECTOR_HEAP = b"--min-vsize=84M"
_SIGACTION_BYTES = 256  # More than the structure takes.


class EmbeddedR:
    def __init__(self) -> None:
        os.environ["R_HOME"] = _R_HOME
        for name in ("share", "include", "doc"):
            os.environ[f"R_{name.upper()}_DIR"] = f"{_R_HOME}/{name}"
        # To learn a library path and variables that the image does not need, rpy2 would run Rscript twice.
        with mock.patch("rpy2.situation.r_ld_library_path_from_subprocess", return_value=""):
            from rpy2 import rinterface
            from rpy2.rinterface_lib import embedded, openrlib
        self.rinterface: Any = rinterface
        self._api = openrlib.rlib
        self._ffi = openrlib.ffi
        self._libc = ctypes.CDLL(None)

        # Started here instead of by rpy2, R keeps its own signal handlers and its check on the C stack.
        words = [self._ffi.new("char[]", word) for word in (*_COMMAND_LINE, _VECTOR_HEAP)]
        self._api.Rf_initialize_R(len(words), words)
        self._api.R_Interactive = False
        self._api.setup_Rmainloop()
        self._interrupt_handler = ctypes.create_string_buffer(_SIGACTION_BYTES)
        self._libc.sigaction(signal.SIGINT, None, self._interrupt_handler)
        embedded._setinitialized()
        rinterface._rinterface._register_external_symbols()
        rinterface._post_initr_setup()

        # Only the cell's own code may be interrupted: rpy2 would turn an interrupt into an exception here.
        self._libr = ctypes.CDLL(f"{_R_HOME}/lib/libR.so")
        self._interrupts_suspended = ctypes.c_int.in_dll(self._libr, "R_interrupts_suspended")
        self._interrupts_suspended.value = True

    def enter_fork(self, write: Callable[[bytes, bool], None]) -> None:
        """`write` is given all that R prints, and whether it is for stderr."""

        def write_console(text: Any, length: int, stream: int) -> None:
            write(self._ffi.unpack(text, length), stream != 0)

        self._console = self._ffi.callback("void(char *, int, int)", write_console, onerror=lambda *_: None)
        self._api.R_Outputfile = self._api.R_Consolefile = self._api.ptr_R_WriteConsole = self._ffi.NULL
        self._api.ptr_R_WriteConsoleEx = self._console
        self._libc.sigaction(signal.SIGINT, self._interrupt_handler, None)
        self._libc.srand(int.from_bytes(os.urandom(3)))  # tempfile() draws on this.

    def prepare_for_forks(self, samples: Any) -> None:
        """`samples` is a list with an object of each size, which has been through a collection."""
        self._api.R_gc()
        addresses = [int(self._ffi.cast("uintptr_t", sample.__sexp__._cdata)) for sample in samples]
        heap.stop_counting_references(self._libr, addresses)

    def set_command_line(self, words: list[bytes]) -> None:
        self._libr.R_set_command_line_arguments(len(words), (ctypes.c_char_p * len(words))(*words))

    def forget_interrupts(self) -> None:
        self._api.R_interrupts_pending = 0

    def evaluate(self, call: Any, scope: Any = None, *, interruptible: bool = True) -> bool:
        """As R's own prompt would, by default among the globals. False if it failed."""
        return self._value_of(call.__sexp__._cdata, scope, interruptible=interruptible) is not None

    def evaluate_result_of(self, call: Any, home: Any, scope: Any = None) -> bool:
        """Evaluate `call` in `home`, and then the call that it returns. rpy2's wrappers would take longer than both."""
        returned = self._value_of(call.__sexp__._cdata, home, interruptible=False)
        if returned is None:
            return False
        self._api.Rf_protect(returned)
        value = self._value_of(returned, scope, interruptible=True)
        self._api.Rf_unprotect(1)
        return value is not None

    def is_true(self, call: Any, home: Any) -> bool:
        """`call` returns one logical value."""
        value = self._value_of(call.__sexp__._cdata, home, interruptible=False)
        return value is not None and self._api.LOGICAL(value)[0] == 1

    def _value_of(self, call: Any, scope: Any, *, interruptible: bool) -> Any:
        """`call` is a pointer. So is its value, which lasts only until R next allocates. None after a failure."""
        environment = self.rinterface.globalenv if scope is None else scope
        has_failed = self._ffi.new("int *")
        self._interrupts_suspended.value = not interruptible
        value = self._api.R_tryEval(call, environment.__sexp__._cdata, has_failed)
        self._interrupts_suspended.value = True
        return None if has_failed[0] else value

    def run_exit_finalizers(self) -> None:
        self._api.R_RunExitFinalizers()
