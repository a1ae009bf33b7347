"""The functions that a snapshot's pickles call. Their names and arguments are part of the stored format."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

Reduction = Any  # What `__reduce__` returns, or NotImplemented to leave it to pickle.
_Maker = TypeVar("_Maker", bound=Callable[..., Any])
# Pickles know them by this name, so that their own files can move.
ATOMS = (str, bytes, int, float, bool, type(None))  # These hold no other value.
MAKERS = ModuleType("kernelexec_makers")


class UnsavableError(Exception):
    """Its message is the whole of the reason."""


def maker(function: _Maker) -> _Maker:
    function.__module__ = MAKERS.__name__
    setattr(MAKERS, function.__name__, function)
    return function


def then(reduction: tuple[Any, ...], finish: Callable[[Any, Any], None], state: Any) -> Reduction:
    """Make the object, and then call `finish` with it and `state`, which may refer back to it."""
    return *reduction[:2], state, None, None, finish


class Call:
    """Is loaded as the value of a call, at its place in the pickle."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduction = (function, arguments)

    def __reduce__(self) -> Reduction:
        return self._reduction
