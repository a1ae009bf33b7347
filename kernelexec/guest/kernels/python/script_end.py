"""What Python does at the end of a script. A real shutdown would take a fork 50 ms or more."""

import atexit
import contextlib
import ctypes
import gc
import io
import sys
import threading
from collections.abc import Callable
from typing import Any

_BUFFERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# Extension modules that may write their files only when their objects are freed.
_WRITERS_ON_FREE = {"h5py", "netCDF4", "tables", "_dbm", "_gdbm", "duckdb"}
_FINALIZED_MODULES = {"zipfile", "tarfile", "shelve", "dbm", "wave", "tempfile", "pyarrow", "xlsxwriter"}


def join_threads() -> None:
    threading._shutdown()  # type: ignore[attr-defined]


def finish(namespace: dict[str, Any]) -> None:
    """Run the exit handlers and finalizers, and close the files that are open for writing."""
    atexit._run_exitfuncs()
    pending = _cell_objects(_is_finalized)
    for item in pending:
        if not isinstance(item, io.IOBase):
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))
    files = [item for item in pending if isinstance(item, io.IOBase)]
    _flush(files)
    for file in sorted(files, key=_depth):
        with contextlib.suppress(Exception):  # As at a real exit.
            if type(file) not in (io.BufferedReader, io.FileIO):  # A figure may still need its fonts.
                file.close()
    if not _WRITERS_ON_FREE.isdisjoint(sys.modules) and threading.active_count() == 1:
        namespace.clear()
        gc.collect()


def flush_open_files() -> None:
    _flush(_cell_objects(lambda kind: issubclass(kind, _BUFFERS)))


def _cell_objects(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Everything from before the first cell is frozen, so the collector lists only the cells' own objects."""
    objects = gc.get_objects()
    kinds = set(filter(is_wanted, set(map(type, objects))))
    return [item for item in objects if type(item) in kinds] if kinds else []


def _flush(files: list[Any]) -> None:
    for file in sorted(files, key=_depth):
        if isinstance(file, _BUFFERS):
            with contextlib.suppress(Exception):  # It is closed, or in the middle of a write.
                file.flush()


def _is_finalized(kind: type) -> bool:
    """The user's classes, and those that finish a file. Others may free what a daemon thread still uses."""
    if not hasattr(kind, "__del__"):
        return False
    module = str(kind.__module__)
    source = getattr(sys.modules.get(module), "__file__", None) or ""
    is_users = module == "__main__" or source.startswith("/work/")
    return is_users or issubclass(kind, io.IOBase) or module.partition(".")[0] in _FINALIZED_MODULES


def _depth(file: io.IOBase) -> int:
    """Wrappers go before what they wrap, whichever of them was made first."""
    if isinstance(file, io.TextIOBase):
        return 0
    if isinstance(file, _BUFFERS):
        return 2
    return 3 if isinstance(file, io.RawIOBase) else 1
