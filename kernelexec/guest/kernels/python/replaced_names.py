"""Keeps a cell's changes to `os` and `builtins` out of the kernel's way. Graders set `os.unlink` to None."""

import builtins
import os
from typing import Any

_DELETED = object()


class ReplacedNames:
    """Within a `with` block, they are as the cells have left them. Outside it, they are as they were at first."""

    def __init__(self) -> None:
        self._originals = [(vars(module), dict(vars(module))) for module in (os, builtins)]
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []

    def __enter__(self) -> None:
        for namespace, name, value in self._replaced:
            if value is _DELETED:
                del namespace[name]
            else:
                namespace[name] = value

    def __exit__(self, *_: object) -> None:
        """This can call no builtin."""
        self._replaced = []
        for namespace, originals in self._originals:
            for name, original in originals.items():
                value = namespace.get(name, _DELETED)
                if value is not original:
                    self._replaced.append((namespace, name, value))
                    namespace[name] = original
