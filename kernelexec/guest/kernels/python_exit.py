"""What Python does at the end of a script. A real shutdown would take a fork 50 ms or more."""

import atexit
import contextlib
import ctypes
import gc
import io
import sys
import threading
from typing import Any


def end_script(shell: Any) -> None:
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # Everything from before the cell is frozen, so these are the cell's own objects.
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__") and _is_finalized(kind)}
    pending = [item for item in objects if type(item) in kinds] if kinds else []
    del objects
    files = [item for item in pending if isinstance(item, io.IOBase)]
    for item in pending:
        if not isinstance(item, io.IOBase):
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))
    # Wrappers go before what they wrap, whichever of them was made first.
    files.sort(key=_depth)
    for file in files:
        if isinstance(file, _BUFFERS):
            with contextlib.suppress(Exception):
                file.flush()
    for file in files:
        with contextlib.suppress(Exception):
            file.close()
    # Extension types may write their files only when they are freed. That is of no use to plain data.
    if not _WRITERS_ON_FREE.isdisjoint(sys.modules) and threading.active_count() == 1:
        shell.user_ns.clear()
        gc.collect()


_BUFFERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_WRITERS_ON_FREE = {"h5py", "netCDF4", "tables", "_dbm", "_gdbm", "duckdb"}
_FINALIZED_MODULES = {"zipfile", "tarfile", "shelve", "dbm", "wave", "tempfile", "pyarrow", "xlsxwriter"}


def _is_finalized(kind: type) -> bool:
    """The user's classes, and those that finish a file. Others may free what a daemon thread still uses."""
    module = str(kind.__module__)
    source = getattr(sys.modules.get(module), "__file__", None) or ""
    own = module == "__main__" or source.startswith("/work/")
    return own or issubclass(kind, io.IOBase) or module.partition(".")[0] in _FINALIZED_MODULES


def _depth(file: io.IOBase) -> int:
    if isinstance(file, io.TextIOBase):
        return 0
    return 3 if isinstance(file, io.RawIOBase) else 2 if isinstance(file, _BUFFERS) else 1
