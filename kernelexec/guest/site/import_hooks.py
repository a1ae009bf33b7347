"""Runs a function on a library's module just after its import."""

import sys

TYPE_CHECKING = False  # Importing typing would slow every Python's start.
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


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
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later_finders)
        spec = next(filter(None, specs), None)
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
