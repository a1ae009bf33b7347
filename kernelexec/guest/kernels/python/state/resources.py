"""Objects of the standard library that pickle refuses, or would bring back wrong."""

import codecs
import gc
import io
import os
import stat
import subprocess
import threading
import types
import weakref
from typing import Any

from .definitions import imported, is_written_in_python
from .makers import Reduction, UnsavableError, maker, then

_STANDARD_STREAMS = ("stdin", "stdout", "stderr")
_NEWLINES = ("", "\n", "\r", "\r\n")
# Pickle would take some of these, which hold a bare descriptor. By module and name.
REFUSED = {
    ("multiprocessing.connection", "Connection"): "a connection to another process cannot be saved",
    ("multiprocessing.shared_memory", "ShareableList"): "it is shared with other processes",
    ("threading", "Thread"): "a thread cannot be saved",
    ("builtins", "generator"): "a generator cannot be saved",
}


@maker
def raw_file(path: str, flags: int, mode: str, name: Any, position: int) -> io.FileIO:
    """It is neither made nor emptied, whatever its mode."""
    file = io.FileIO(os.open(path, flags), mode)
    file.name = file.fileno() if isinstance(name, int) else name
    file.seek(position)
    return file


@maker
def buffered_file(kind: Any, raw: Any, position: int) -> Any:
    file = kind(raw)
    file.seek(position)
    return file


@maker
def text_file(buffer: Any, options: dict[str, Any], position: int, attributes: dict[str, Any]) -> Any:
    file = io.TextIOWrapper(buffer, **options)
    file.seek(position)
    vars(file).update(attributes)
    return file


@maker
def closed_file(name: Any, mode: str, encoding: str | None) -> Any:
    with open(os.devnull, mode.replace("x", "w"), encoding=encoding) as file:
        binary: Any = getattr(file, "buffer", file)
        binary.raw.name = name
    return file


def _reduce_file(file: Any) -> Reduction:
    if file.closed:
        encoding = getattr(file, "encoding", None)
        # One that wraps something else, such as a compressed file, may have neither.
        mode = getattr(file, "mode", None)
        mode = mode if isinstance(mode, str) else "r" if encoding else "rb"
        return closed_file, (getattr(file, "name", None), mode, encoding)
    is_text = isinstance(file, io.TextIOWrapper)
    name: Any = getattr(file, "name", None)
    if name in (f"<{stream}>" for stream in _STANDARD_STREAMS):
        return imported, ("sys", f"__{name[1:-1]}__" if is_text else f"__{name[1:-1]}__.buffer")
    if not file.seekable():
        raise UnsavableError("an open pipe or socket cannot be saved")
    position = file.tell()
    if is_text:
        options = {name: getattr(file, name) for name in ("encoding", "errors", "line_buffering", "write_through")}
        return text_file, (file.buffer, options | {"newline": _newline_of(file)}, position, vars(file))
    if not isinstance(file, io.FileIO):
        return buffered_file, (type(file), file.raw, position)
    info = os.fstat(file.fileno())
    if stat.S_ISREG(info.st_mode) and info.st_nlink == 0:
        raise UnsavableError("its file has no name, or has been deleted")
    access = os.O_RDWR if file.readable() and file.writable() else os.O_WRONLY if file.writable() else os.O_RDONLY
    flags = access | (os.O_APPEND if "a" in file.mode else 0)
    return raw_file, (os.readlink(f"/proc/self/fd/{file.fileno()}"), flags, file.mode, name, position)


def reduce_temporary_file(closer: Any) -> Reduction:
    if closer.delete and not closer.close_called:  # A second copy, freed while loading, would delete the file.
        raise UnsavableError("an open temporary file cannot be saved")
    return NotImplemented


def _newline_of(file: io.TextIOWrapper) -> str | None:
    """A text file does not say what `newline` it was opened with, but its parts do."""
    parts = gc.get_referents(file)
    for decoder in parts:
        if isinstance(decoder, io.IncrementalNewlineDecoder):
            decoder.reset()
            return "" if "\r" in decoder.decode(codecs.encode("\r\n", file.encoding), True) else None
    return next((part for part in parts if isinstance(part, str) and part in _NEWLINES), None)


@maker
def lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _reduce_lock(value: Any) -> Reduction:
    is_reentrant = hasattr(value, "_is_owned")
    if (is_reentrant and value._is_owned()) or not value.acquire(blocking=False):
        raise UnsavableError("a lock that is held cannot be saved")
    value.release()
    return lock, (is_reentrant,)


class _Gone:
    pass


@maker
def dead_reference() -> Any:
    return weakref.ref(_Gone())


def _reduce_reference(reference: Any) -> Reduction:
    target = reference()
    if target is None:
        return dead_reference, ()
    key = (reference.key,) if isinstance(reference, weakref.KeyedRef) else ()
    return type(reference), (target, reference.__callback__, *key)


@maker
def dict_view(mapping: dict[Any, Any], name: str) -> Any:
    return getattr(dict, name)(mapping)


def _reduce_dict_view(view: Any) -> Reduction:
    return dict_view, (*gc.get_referents(view), type(view).__name__.removeprefix("dict_"))


def _reduce_process(process: subprocess.Popen[Any]) -> Reduction:
    if process.returncode is None:
        raise UnsavableError("its process is running, or has not been waited for")
    return NotImplemented


@maker
def exception(kind: Any, arguments: tuple[Any, ...]) -> BaseException:
    builtin: Any = next(
        base for base in kind.__mro__ if not is_written_in_python(base) and issubclass(base, BaseException)
    )
    error: BaseException = builtin.__new__(kind, *arguments)
    builtin.__init__(error, *arguments)
    return error


def reduce_exception(error: BaseException) -> Reduction:
    """Pickle would give the message to the class's own `__init__`, which may take something else."""
    if isinstance(type(error).__reduce__, types.FunctionType):
        return NotImplemented
    reduction: Reduction = error.__reduce__()
    _, arguments, *state = reduction
    causes = {name: getattr(error, name) for name in ("__cause__", "__context__", "__suppress_context__")}
    return then((exception, (type(error), arguments)), set_exception_state, (state[0] if state else {}, causes))


@maker
def set_exception_state(error: BaseException, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    for attributes in state:
        for name, value in attributes.items():
            object.__setattr__(error, name, value)  # A frozen dataclass would refuse.


REDUCERS: dict[type, Any] = {
    **dict.fromkeys(
        (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO), _reduce_file
    ),
    **dict.fromkeys((type(threading.Lock()), type(threading.RLock())), _reduce_lock),
    **dict.fromkeys((weakref.ref, weakref.KeyedRef), _reduce_reference),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), _reduce_dict_view),
    subprocess.Popen: _reduce_process,
}
# A subclass of one of these has more to it than its reducer knows.
ONLY_EXACT = {*REDUCERS, classmethod, staticmethod} - {subprocess.Popen}
