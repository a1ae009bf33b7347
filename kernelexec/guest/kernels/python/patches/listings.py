"""The standard library's listings of a folder, which would take the cell's own file for one of the user's."""

import contextlib
import functools
import glob
import os
from collections.abc import Iterator
from typing import Any

_names: list[str | bytes] = []


class _Entries:
    """What `os.scandir` returns, less the cell's file."""

    def __init__(self, entries: Any) -> None:
        self._entries = entries
        self.close = entries.close

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        entry = next(self._entries)
        return next(self._entries) if entry.name in _names else entry

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def hide(name: str) -> None:
    _names[:] = [name, name.encode()]


def is_hidden(name: str) -> bool:
    return name in _names


@contextlib.contextmanager
def unhidden() -> Iterator[None]:
    names = list(_names)
    _names.clear()
    try:
        yield
    finally:
        _names[:] = names


def patch() -> None:
    original_listdir = os.listdir
    original_scandir = os.scandir

    @functools.wraps(original_listdir)
    def listdir(path: Any = None) -> Any:
        names = original_listdir(path)
        for name in _names:
            if names and type(names[0]) is type(name) and name in names:
                names.remove(name)
        return names

    @functools.wraps(original_scandir)
    def scandir(path: Any = None) -> Any:
        return _Entries(original_scandir(path))

    listdir.__module__ = scandir.__module__ = "os"  # Where pickle must find them.
    os.supports_fd |= {listdir, scandir}
    vars(os).update(listdir=listdir, scandir=scandir)
    glob._StringGlobber.scandir = staticmethod(scandir)  # type: ignore[attr-defined]  # pathlib's own hold on it.
