"""Writes Python's state. Its index lists the entries, whose pickles follow each other in that order."""

import gc
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...snapshots.parts import reason_for
from ...snapshots.steps import SavedState
from ...snapshots.worker import Attempt, StartOverError
from . import libraries, namespaces, polars_frames, settings
from .makers import MAKERS, UnsavableError
from .pickling import StatePickler

# An entry's place, if it is not the number of one of the user's modules.
SETTING, OUTPUT, SHELL = "setting", "output", "shell"


class Entry(NamedTuple):
    name: str  # As `lost` would give it.
    place: int | str
    key: str | int
    read: Callable[[], Any]


def reason_of(error: BaseException) -> str:
    return str(error) if isinstance(error, UnsavableError) else reason_for(error)


class _Nowhere:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def write(self, _: Any) -> None:
        self._attempt.tell_of_progress()


class Saving:
    def __init__(self, shell: Any, attempt: Attempt) -> None:
        """This runs in the kernel, and takes what a fork would not have."""
        self._shell = shell
        self._random_state = random.getstate()
        self._frames = polars_frames.write_all(attempt.writer)
        attempt.left_out |= libraries.unsaved_tables()
        for thread in filter(_is_users, threading.enumerate()):
            attempt.left_out[thread.name] = "a running thread cannot be saved"

    def write(self, attempt: Attempt) -> SavedState:
        gc.disable()  # A collection would copy every page, and run the finalizers of the session's objects.
        imports = [name for name, module in sys.modules.items() if _was_imported_as(name, module)]
        sys.modules[MAKERS.__name__] = MAKERS
        modules = namespaces.own_modules(self._shell.user_module)
        entries = [entry for entry in self._entries(modules) if entry.name not in attempt.left_out]
        start = attempt.writer.size
        pickler = StatePickler(attempt.writer, modules, self._frames)
        remaining = iter(entries)
        if not _dump_all(pickler, remaining, attempt):
            # The memo now has half of an entry. The rest are tried here, so that one more attempt is enough.
            while not _dump_all(StatePickler(_Nowhere(attempt), modules, self._frames), remaining, attempt):
                pass
            raise StartOverError
        attempt.begin("")
        attempt.left_out |= pickler.databases.lost
        own_names = {module.__name__ for module in modules}
        index = {
            "path": [path for path in sys.path if isinstance(path, str)],
            "modules": list(map(namespaces.describe, modules[1:])),
            "imports": [name for name in imports if name not in own_names],
            "entries": [entry[:3] for entry in entries],
            "start": start,
            "buffers": pickler.write_buffers(attempt.writer),
        }
        names = [entry.name for entry in entries if entry.place == 0 and entry.name not in self._shell.user_ns_hidden]
        return SavedState(index, names, sorted({name.partition(".")[0] for name in imports} - sys.stdlib_module_names))

    def _entries(self, modules: list[types.ModuleType]) -> Iterator[Entry]:
        variables = [
            (number, key, value)
            for number, module in [*enumerate(modules)][::-1]
            for key, value in namespaces.variables_of(module).items()
        ]
        # Loading an object may run its class's code, and that needs its globals. So these come first.
        variables.sort(key=lambda variable: not issubclass(type(variable[2]), types.ModuleType | types.FunctionType))
        for number, key, value in variables:
            yield Entry(f"{modules[number].__name__}.{key}" if number else key, number, key, _giving(value))
        for number, output in self._shell.history.outputs().items():
            yield Entry(f"Out[{number}]", OUTPUT, number, _giving(output))
        yield Entry("In[]", SHELL, "inputs", self._shell.history.inputs)
        yield Entry("which values are shown", SHELL, "interactivity", _giving(self._shell.ast_node_interactivity))
        for name, read in settings.read_all(self._random_state):
            yield Entry(name, SETTING, name, read)


def _giving(value: Any) -> Callable[[], Any]:
    return lambda: value


def _was_imported_as(name: str, module: Any) -> bool:
    spec = vars(module).get("__spec__") if issubclass(type(module), types.ModuleType) else None
    return getattr(spec, "name", None) == name and not name.startswith(__name__.partition(".")[0])


def _is_users(thread: threading.Thread) -> bool:
    """A library starts its own again when it needs them."""
    code = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread)
    is_own_code = getattr(code, "__module__", None) == "__main__" or type(thread) in (threading.Thread, threading.Timer)
    is_pool = str(getattr(code, "__module__", "")).startswith(("concurrent.", "multiprocessing."))
    return thread.native_id != os.getpid() and is_own_code and not is_pool


def _dump_all(pickler: StatePickler, entries: Iterator[Entry], attempt: Attempt) -> bool:
    """Stop at the first that fails."""
    for entry in entries:
        attempt.begin(entry.name)
        try:
            pickler.dump(entry.read())
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            attempt.left_out[entry.name] = reason_of(error)
            return False
    return True
