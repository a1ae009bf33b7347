"""Watches the import system, to learn which module imports which, and what else each does to the process."""

import builtins
import contextlib
import importlib.util
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _set_initializing(spec: ModuleSpec, value: bool) -> None:
    vars(spec)["_initializing"] = value


class Recording:
    """What is imported while it lasts, by which module, and with what effect on the process."""

    def __init__(self, imports: defaultdict[str, set[str]], known: set[str]) -> None:
        self.loaded_by_parent: set[str] = set()
        self.filter_owners: dict[Any, str] = dict.fromkeys(warnings.filters, "")
        self.variable_owners: dict[str, str] = dict.fromkeys(os.environ, "")
        self._variable_count = len(os.environ)
        self._imports = imports
        self._known = known
        self._loading = [""]
        self._bootstrap: Any = sys.modules["_frozen_importlib"]
        self._real_import = builtins.__import__
        self._real_load = self._bootstrap._find_and_load

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        # An import of what is loaded already calls no finder. From Python it calls `__import__`, and from
        # Cython it only asks the module's spec whether it is still being loaded.
        builtins.__import__ = self._import
        self._bootstrap._find_and_load = self._load
        ModuleSpec._initializing = property(self._is_initializing, _set_initializing)  # type: ignore[attr-defined]
        try:
            yield
        finally:
            builtins.__import__ = self._real_import
            self._bootstrap._find_and_load = self._real_load
            del ModuleSpec._initializing  # type: ignore[attr-defined]

    def _is_initializing(self, spec: ModuleSpec) -> bool:
        if sys._getframe(1).f_code.co_name == "_call_with_frames_removed":  # An extension module is loading.
            self._imports[self._loading[-1]].add(spec.name)
        return bool(vars(spec).get("_initializing"))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        module = self._real_import(name, globals, locals, fromlist, level)
        if level:
            name = importlib.util.resolve_name("." * level + name, globals.get("__package__"))
        submodules = [f"{name}.{item}" for item in fromlist or () if f"{name}.{item}" in sys.modules]
        self._imports[self._loading[-1]].update([name, *submodules])
        return module

    def _load(self, name: str, *arguments: Any) -> Any:
        self._imports[self._loading[-1]].add(name)
        if name in sys.modules:
            return self._real_load(name, *arguments)
        parent = name.rpartition(".")[0]
        if parent:
            self._imports[name].add(parent)
        if parent in self._loading and parent in sys.modules:
            self.loaded_by_parent.add(name)
        self._note_effects()
        self._loading.append(name)
        try:
            return self._real_load(name, *arguments)
        finally:
            self._note_effects()
            self._loading.pop()

    def _note_effects(self) -> None:
        """Put whatever is new down to the module that is running."""
        owner = self._loading[-1]
        for name in reversed(sys.modules):  # Such as six.moves, which six puts there itself.
            if name in self._known and name != owner:
                break
            self._known.add(name)
            self._imports[owner].add(name)
        for entry in warnings.filters:
            self.filter_owners.setdefault(entry, owner)
        if len(os.environ) != self._variable_count:
            self._variable_count = len(os.environ)
            self.variable_owners = dict.fromkeys(os.environ, owner) | self.variable_owners
