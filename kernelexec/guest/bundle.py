"""The bytecode of the modules that a kernel starts with, in one file.

To find and open some 400 modules one by one takes a fifth of a kernel's start, and nearly half on gVisor.
This module is imported before any other, so it uses only those that Python itself starts with.
"""

import marshal
import os
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import PathFinder, SourceFileLoader, spec_from_file_location

from .constants import PACKAGES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CODE_FILE, INDEX_FILE = (f"{os.path.dirname(__file__)}/bundle.{part}" for part in ("code", "index"))


class _Finder:
    """An entry of `sys.meta_path`. The modules that it finds are in no way different from any others."""

    def __init__(self) -> None:
        with open(INDEX_FILE, "rb") as file:
            self._index = marshal.loads(file.read())
        self.file = open(CODE_FILE, "rb", buffering=0)  # noqa: SIM115

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._index:
            return None
        path, offset, size = self._index[name]
        loader: Any = SourceFileLoader(name, path)

        def get_code_once(_name: str) -> object:
            del loader.get_code
            if self.file.closed:  # The module was found, and is loaded only later.
                return loader.get_code(name)
            return marshal.loads(os.pread(self.file.fileno(), size, offset))

        loader.get_code = get_code_once
        return spec_from_file_location(name, path, loader=loader)


def start() -> None:
    """Unless this Python could find other modules than the image's own, or would compile them otherwise."""
    if os.path.exists(INDEX_FILE) and not (_has_other_modules() or sys.flags.optimize):
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())


def _has_other_modules() -> bool:
    if os.environ.get("PYTHONPATH", PACKAGES) != PACKAGES or os.path.exists(PACKAGES):
        return True
    user_site = getattr(sys.modules.get("site"), "USER_SITE", None) or ""
    return os.path.isdir(user_site) and bool(os.listdir(user_site))


def stop() -> None:
    for finder in list(sys.meta_path):
        if isinstance(finder, _Finder):
            sys.meta_path.remove(finder)
            finder.file.close()
