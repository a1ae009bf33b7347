"""Keeps a template's modules out of a cell's sight until the cell imports them.

A script starts with none of them in `sys.modules`. So the template records what each module imported,
and then hides them all. Importing one brings back just what a real import would have loaded.
"""

import contextlib
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ...site.import_hooks import find_with_later_finders
from .import_recording import Recording


def modules_in(folder: str | os.PathLike[str]) -> set[str]:
    """The names that `import` would find in a folder on `sys.path`."""
    names = set()
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            is_module = entry.name.endswith((".py", ".pyc", ".so"))
            if is_module or (entry.is_dir() and os.path.exists(f"{entry.path}/__init__.py")):
                names.add(entry.name.partition(".")[0])
    return names


class Preloaded:
    """The hidden modules, and the entry of `sys.meta_path` that brings them back."""

    def __init__(self, on_reveal: Mapping[str, Callable[[Any], None]]) -> None:
        self.sought: set[str] = set()  # The top-level names that the hidden modules tried to import.
        self._on_reveal = on_reveal
        self._hidden: dict[str, Any] = {}
        self._imports: defaultdict[str, set[str]] = defaultdict(set)
        self._all_imports: dict[str, list[str]] = {}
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
        recording = Recording(self._imports, visible | self._hidden.keys())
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
        revealed = {name: self._hidden.pop(name) for name in self._hidden_imports(imported)}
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

    def _hidden_imports(self, name: str) -> list[str]:
        """`name` and all that it imports, as far as they are hidden."""
        if name in self._all_imports:
            return [other for other in self._all_imports[name] if other in self._hidden]
        found: set[str] = set()
        pending = {name}
        while pending:
            found |= pending
            imported = set().union(*(self._imports.get(other, ()) for other in pending))
            pending = {other for other in imported - found if other in self._hidden}
        return list(found & self._hidden.keys())

    def index(self, likely_imports: list[str]) -> None:
        """Work out these imports ahead. A fork copies each page that it touches, so the names are put together."""
        copies = {name: name.encode().decode() for name in self._hidden}
        self._hidden = {copies[name]: module for name, module in self._hidden.items()}
        packages = [name.partition(".")[0] for name in likely_imports]
        for name in self._hidden.keys() & {*packages, *likely_imports}:
            self._all_imports[name] = [copies[other] for other in self._hidden_imports(name)]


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
