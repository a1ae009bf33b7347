"""The user's own namespaces: the cells' globals, and the modules that were imported from the sandbox's files.

Such a module is saved like the globals, and is not imported again. Its file may have changed, its
variables may have, and its code may have effects.
"""

import builtins
import importlib.util
import sys
from types import ModuleType
from typing import Any

from ....constants import WORKSPACE

_WRITABLE_FOLDERS = (f"{WORKSPACE}/", "/mnt/data/", "/tmp/", "/var/tmp/", "/home/user/")
# What the kernel or the import system sets for itself.
_NOT_VARIABLES = {
    "__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__spec__", "__warningregistry__", "_dh",
}  # fmt: skip


def _is_own(module: Any) -> bool:
    path = vars(module).get("__file__") if type(module) is ModuleType else None
    if not (isinstance(path, str) and path.endswith(".py")):
        return False
    return (path.startswith(_WRITABLE_FOLDERS) or not path.startswith("/")) and "/site-packages/" not in path


def is_imported(module: ModuleType) -> bool:
    return sys.modules.get(getattr(module, "__name__", "")) is module


def own_modules(main: ModuleType) -> list[ModuleType]:
    """`main` is the first. A variable may hold one that was loaded by its path, and is not in `sys.modules`."""
    candidates = [*sys.modules.values(), *vars(main).values()]
    return [main, *dict.fromkeys(module for module in candidates if module is not main and _is_own(module))]


def variables_of(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(name, str) and name not in _NOT_VARIABLES}


def describe(module: ModuleType) -> list[Any]:
    return [module.__name__, module.__file__, is_imported(module)]


def make_empty(name: str, path: str, was_imported: bool) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins)
    if was_imported:
        sys.modules[name] = module
    return module


def anchors(modules: list[ModuleType]) -> list[Any]:
    """The objects that the first numbers of the memo stand for. Pickle would make a copy of a list or dict."""
    return [vars(builtins), sys.modules, sys.path, *modules, *map(vars, modules)]
