"""glibc keeps memory that has been freed, and it is then measured as in use. Other C libraries are left alone."""

from __future__ import annotations

import ctypes
import logging
import sys

from kernelexec.common.telemetry import ignoring

_log = logging.getLogger(__name__)
_M_ARENA_MAX = -8


def trim() -> None:
    """Give what is free back to the system."""
    _call("malloc_trim", 0)


def use_one_arena() -> None:
    """For a process of our own, before it has threads. `trim` leaves up to 64 MiB in each thread's arena."""
    _call("mallopt", _M_ARENA_MAX, 1)


def _call(function: str, *arguments: int) -> None:
    if sys.platform == "linux":
        with ignoring(AttributeError, _log, "tuning the heap of another C library"):
            getattr(ctypes.CDLL(None), function)(*arguments)
