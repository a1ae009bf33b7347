"""Runs a function on a library's module just after its import."""

import sys

TYPE_CHECKING = False  # Importing typing would slow every Python's start.
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def find_with_later_finders(finder: "Any", name: str, path: "Any", target: "Any") -> "ModuleSpec | None":
    """What an import would find if `finder` were not on `sys.meta_path`."""
    later_finders = sys.meta_path[sys.meta_path.index(finder) + 1 :]
    specs = (other.find_spec(name, path, target) for other in later_finders)
    return next(filter(None, specs), None)


class PatchingFinder:
    """An entry of `sys.meta_path`. A patch that raises is reported to `on_failure`, and the import goes on."""

    def __init__(
        self, patches: "Mapping[str, Callable[[Any], None]]", on_failure: "Callable[[str, Exception], None]"
    ) -> None:
        self._patches = patches
        self._on_failure = on_failure

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in self._patches:
            return None
        spec = find_with_later_finders(self, name, path, target)
        is_installed = spec and "packages/" in (spec.origin or "")  # Not a workspace file of that name.
        if spec and spec.loader and is_installed:
            execute = spec.loader.exec_module

            def execute_and_patch(module: "ModuleType") -> None:
                execute(module)
                try:
                    self._patches[name](module)
                except Exception as error:  # Another version of the library, which must still import.
                    self._on_failure(name, error)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
