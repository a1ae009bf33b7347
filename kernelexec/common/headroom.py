"""The one account of what this process is about to put in its own memory, so that Linux need not kill it.

What it holds already is missing from the memory that is measured. A claim stands only for what is still to come.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterator

from kernelexec.common import heap, host_memory
from kernelexec.common.sizes import MIB, size_text
from kernelexec.common.telemetry import ignoring
from kernelexec.errors import CapacityError

_log = logging.getLogger(__name__)
ALWAYS_COPIED_BYTES = 8 * MIB  # Of a sandbox's files, however short the host is of memory.
_SMALL_BYTES = MIB  # Below this, a look at the memory would take longer than the work.
_PATIENCE_SECONDS, _POLL_SECONDS = 5, 0.01
_cgroup_limits = functools.cache(host_memory.enclosing_limits)
_lock = threading.Lock()
_claims: dict[object, int] = {}


def _forget_in_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _claims.clear()
    _cgroup_limits.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_fork)


def ceiling() -> int:
    return host_memory.ceiling(_cgroup_limits())


def host_reserve() -> int:
    """What sandboxes must leave to the host itself."""
    return min(max(ceiling() // 20, 24 * MIB), 256 * MIB)


def unclaimed() -> int:
    with ignoring(OSError, _log, "measuring the memory of a machine that runs no sandboxes"):
        return host_memory.memory_left(_cgroup_limits()) - sum(_claims.copy().values())
    return sys.maxsize


def _room() -> int:
    return unclaimed() - host_reserve() // 2 if sys.platform == "linux" else sys.maxsize


@contextlib.asynccontextmanager
async def copying_out(size: int) -> AsyncIterator[int]:
    """Held while the host reads `size` bytes of a sandbox's files. It gives how many there is room for."""
    if size <= ALWAYS_COPIED_BYTES:
        yield ALWAYS_COPIED_BYTES
        return
    deadline = time.monotonic() + _PATIENCE_SECONDS
    # A copy that is under way is counted twice in part, so it is waited for.
    while _claims and _room() < size and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    key = object()
    with _lock:
        room = max(_room(), ALWAYS_COPIED_BYTES)
        _claims[key] = min(size, room)
    try:
        yield room
    finally:
        _claims.pop(key, None)


@contextlib.contextmanager
def needing(size: int, what: str) -> Iterator[None]:
    """Held while work takes `size` more bytes. This blocks while they are not there, as sessions may be parked."""
    key = object()
    if size >= _SMALL_BYTES:
        _claim_whole(key, size, what)
    try:
        yield
    finally:
        _claims.pop(key, None)


def _claim_whole(key: object, size: int, what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with _lock:
            room = max(_room(), 0)
            if room >= size:
                _claims[key] = size
                return
        if time.monotonic() > deadline:
            _log.info("Limit reached: the host needs %d more bytes of memory, and %d are left", size, room)
            raise CapacityError(
                f"The host has no memory to {what}: its next part takes {size_text(size)}, and {size_text(room)} "
                "are left. Nothing is lost. Try again later, or close a session."
            )
        heap.trim()
        time.sleep(_POLL_SECONDS)
