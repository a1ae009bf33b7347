"""Keeps a template's modules out of a cell's sight until the cell imports them.

A script starts with none of them in `sys.modules`. So the template records what each module imported,
and then hides them all. Importing one brings back just what a real import would have loaded.
"""

import builtins
import contextlib
import importlib.util
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ...site.import_hooks import find_with_later_finders


def modules_in(folder: str | os.PathLike[str]) -> set[str]:
    """The names that `import` would find in a folder on `sys.path`."""
    names = set()
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            is_module = entry.name.endswith((".py", ".pyc", ".so"))
            if is_module or (entry.is_dir() and os.path.exists(f"{entry.path}/__init__.py")):
                names.add(entry.name.partition(".")[0])
    return names


class _Recording:
    """What is imported while it lasts, by which module, and with what effect on the process."""

    def __init__(self, imports: defaultdict[str, set[str]], known: set[str]) -> None:
        self.loaded_by_parent: set[str] = set()
        self.filter_owners: dict[Any, str] = dict.fromkeys(warnings.filters, "")
        self.variable_owners: dict[str, str] = dict.fromkeys(os.environ, "")
        self._imports = imports
        self._known = known
        self._loading = [""]
        self._bootstrap: Any = sys.modules["_frozen_importlib"]
        self._real_import = builtins.__import__
        self._real_load = self._bootstrap._find_and_load

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        # Only the first sees an import of what is loaded already. Only the second sees those from C code.
        builtins.__import__ = self._import
        self._bootstrap._find_and_load = self._load
        try:
            yield
        finally:
            builtins.__import__ = self._real_import
            self._bootstrap._find_and_load = self._real_load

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
        if len(os.environ) != len(self.variable_owners):
            self.variable_owners = dict.fromkeys(os.environ, owner) | self.variable_owners


class Preloaded:
    """The hidden modules, and the entry of `sys.meta_path` that brings them back."""

    def __init__(self, on_reveal: Mapping[str, Callable[[Any], None]]) -> None:
        self.sought: set[str] = set()  # The top-level names that the hidden modules tried to import.
        self._on_reveal = on_reveal
        self._hidden: dict[str, Any] = {}
        self._imports: defaultdict[str, set[str]] = defaultdict(set)
        self._detached: set[str] = set()  # Submodules that are no attribute of their package for now.
        self._filters: list[tuple[str, Any]] = []
        self._variables: list[tuple[str, str, str]] = []
        self._kernel_modules = set(sys.modules)
        sys.meta_path.insert(0, self)

    def get(self, name: str) -> Any:
        """A module, hidden or not, or None."""
        return self._hidden.get(name) or sys.modules.get(name)

    @contextlib.contextmanager
    def hiding(self) -> Iterator[None]:
        """In the template: hide all that the block imports."""
        visible = set(sys.modules)
        filters, variables = list(warnings.filters), set(os.environ)
        recording = _Recording(self._imports, visible | self._hidden.keys())
        recording.filter_owners |= {entry: owner for owner, entry in self._filters}
        recording.variable_owners |= {name: owner for owner, name, _ in self._variables}
        first_seen = set(self._hidden)
        with recording.active():
            yield
        self.sought = {name.partition(".")[0] for names in self._imports.values() for name in names}
        new_modules = sys.modules.keys() - visible
        self._detached |= new_modules - first_seen - recording.loaded_by_parent
        self._hide(new_modules)
        added = [entry for entry in warnings.filters if entry not in filters]
        self._filters[:0] = [(recording.filter_owners.get(entry, ""), entry) for entry in added]
        self._filters = list(dict.fromkeys(self._filters))
        warnings.filters[:] = filters  # type: ignore[index]
        for name in os.environ.keys() - variables:
            self._variables.append((recording.variable_owners.get(name, ""), name, os.environ.pop(name)))

    def _hide(self, names: set[str]) -> None:
        for name in names & self._detached:
            parent, _, child = name.rpartition(".")
            attributes = getattr(sys.modules.get(parent), "__dict__", {})
            if attributes.get(child) is sys.modules[name]:
                del attributes[child]
            else:
                self._detached.discard(name)
        for name in names:
            self._hidden[name] = sys.modules.pop(name)

    def give_way_to(self, names: set[str]) -> None:
        """Hide those of the kernel's own modules for which a script would find a file of the workspace."""
        for name in names & self._kernel_modules:
            self._kernel_modules.discard(name)
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if spec and spec.has_location and name != "encodings":  # A script starts with that one.
                family = {other for other in sys.modules if other.partition(".")[0] == name}
                self._imports[name] |= family
                self._hide(family)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._hidden:
            return None
        spec = find_with_later_finders(self, name, path, target)
        own_spec = getattr(self._hidden[name], "__spec__", None)
        if spec and own_spec and spec.origin == own_spec.origin:
            spec.loader = _HiddenLoader(spec.loader, self._hidden[name], self._reveal)  # type: ignore[assignment]
        return spec

    def _reveal(self, imported: str) -> None:
        revealed = self._take_with_imports(imported)
        for name, module in revealed.items():
            sys.modules.setdefault(name, module)
        for name in self._detached.intersection(revealed):
            parent, _, child = name.rpartition(".")
            if parent in sys.modules:
                vars(sys.modules[parent]).setdefault(child, revealed[name])
        filters = [entry for owner, entry in self._filters if owner in revealed]
        if filters:
            warnings.filters[:0] = filters  # type: ignore[index]
            warnings._filters_mutated()  # type: ignore[attr-defined]
        for owner, name, value in self._variables:
            if owner in revealed:
                os.environ.setdefault(name, value)
        for name, refresh in self._on_reveal.items():
            if name in revealed:
                refresh(revealed[name])

    def _take_with_imports(self, name: str) -> dict[str, Any]:
        taken = {}
        pending = {name}
        while pending:
            found = [other for other in pending if other in self._hidden]
            taken.update({other: self._hidden.pop(other) for other in found})
            pending = set().union(*(self._imports.get(other, ()) for other in found))
        return taken


class _HiddenLoader:
    """Loads a module by handing over the hidden one. In all else it is the module's real loader."""

    def __init__(self, loader: Any, module: Any, reveal: Callable[[str], None]) -> None:
        self._loader = loader
        self._module = module
        self._own_spec = module.__spec__
        self._reveal = reveal

    def create_module(self, spec: ModuleSpec) -> Any:
        self._name = spec.name
        return self._module

    def exec_module(self, module: Any) -> None:
        module.__spec__ = self._own_spec
        self._reveal(self._name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
