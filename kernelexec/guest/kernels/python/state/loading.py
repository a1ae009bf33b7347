"""Loads Python's state into a new kernel."""

import contextlib
import gc
import importlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from ...snapshots.journal import Journal
from ...snapshots.parts import Part
from . import definitions, namespaces, settings
from .saving import OUTPUT, SETTING, SHELL, reason_of
from .unpickling import CarefulUnpickler, QuickUnpickler

_discarded: list[Any] = []  # Second copies of objects, whose finalizers would undo what the first ones rely on.


@contextlib.contextmanager
def _failing_on_version_warnings() -> Iterator[None]:
    """scikit-learn only warns that a model from another version may give wrong results."""

    def show(message: Any, category: type[Warning], *_: Any) -> None:
        if category.__name__.endswith("VersionWarning"):
            raise message

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


class Loading:
    def __init__(self, shell: Any, part: Part, journal: Journal, lost: dict[str, str]) -> None:
        self._shell = shell
        self._part = part
        self._journal = journal
        self._lost = lost
        self._entries = part.index["entries"]
        self._modules = [shell.user_module, *(namespaces.make_empty(*module) for module in part.index["modules"])]

    def run(self) -> None:
        sys.path[:] = self._part.index["path"]
        self._import_libraries()
        gc.disable()  # Nothing is garbage yet, and each collection would look at all that has been loaded.
        try:
            with _failing_on_version_warnings():
                values = self._load_quickly() or self._load_carefully()
        finally:
            gc.enable()
        if definitions.made_classes:  # A cycle makes pickle build a class twice, and its bases would list both.
            definitions.made_classes.clear()
            gc.collect()
        self._apply(values)

    def _import_libraries(self) -> None:
        """One that fails matters only to the variables that need it, and those will say so."""
        for number, name in enumerate(self._part.index["imports"]):
            if name not in sys.modules and self._journal.begin(f"import-{number}"):
                with contextlib.suppress(Exception, SystemExit):
                    importlib.import_module(name)
        for module in filter(namespaces.is_imported, self._modules):  # Its package may be only a folder.
            package, _, name = module.__name__.rpartition(".")
            if package in sys.modules:
                vars(sys.modules[package]).setdefault(name, module)

    def _load_entries(self, unpickler: Any) -> dict[int, Any]:
        """A variable is set at once, as the loading of a later one may use it."""
        values = {}
        for number, (_, place, key) in enumerate(self._entries):
            values[number] = unpickler.load()
            if isinstance(place, int):
                vars(self._modules[place])[key] = values[number]
        return values

    def _load_quickly(self) -> dict[int, Any] | None:
        if self._part.masking_in(self._part.content) or not self._journal.begin("all", self._part.content[1]):
            return None
        unpickler = QuickUnpickler(self._part, namespaces.anchors(self._modules))
        try:
            return self._load_entries(unpickler)
        except (Exception, SystemExit):
            _discarded.extend(item for item in unpickler.memo.copy().values() if _has_own_finalizer(item))
            for _, place, key in self._entries:
                if isinstance(place, int):
                    vars(self._modules[place]).pop(key, None)
            return None

    def _load_carefully(self) -> dict[int, Any]:
        unpickler = CarefulUnpickler(self._part, namespaces.anchors(self._modules), self._journal)
        values = self._load_entries(unpickler)
        for number, (name, place, key) in enumerate(self._entries):
            failure = unpickler.failure_in(values[number])
            if failure:
                self._lost[name] = failure
                del values[number]
                if isinstance(place, int):
                    del vars(self._modules[place])[key]
        _discarded.extend(
            item for item in unpickler.memo.values() if unpickler.failure_in(item) and _has_own_finalizer(item)
        )
        return values

    def _apply(self, values: dict[int, Any]) -> None:
        """The entries that are no variables."""
        by_place: dict[Any, dict[Any, Any]] = {SETTING: {}, OUTPUT: {}, SHELL: {}}
        for number, value in values.items():
            _, place, key = self._entries[number]
            by_place.get(place, {})[key] = value
        self._shell.history.restore(by_place[SHELL].get("inputs", {}), by_place[OUTPUT])
        self._shell.ast_node_interactivity = by_place[SHELL]["interactivity"]
        self._journal.rest()  # A cell's own handler of the alarm may be among them.
        for name, value in by_place[SETTING].items():
            try:
                with (
                    warnings.catch_warnings(action="ignore")
                    if name != settings.WARNING_FILTERS
                    else contextlib.nullcontext()
                ):
                    settings.write(name, value)
            except Exception as error:
                self._lost[name] = reason_of(error)


def _has_own_finalizer(item: Any) -> bool:
    return definitions.is_written_in_python(type(item)) and hasattr(type(item), "__del__")
