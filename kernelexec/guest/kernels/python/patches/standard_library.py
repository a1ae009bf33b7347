"""The standard library, where a forked kernel would otherwise not be like a script."""

import asyncio
import builtins
import functools
import io
import os
import sys
import tempfile
from typing import Any

from ..compiling import AS_AWAITABLE

_JSON_TYPES = (dict, list, str, int, float, type(None))
_LARGEST_C_INT = 2**31 - 1


def forget_temporary_names() -> None:
    """Every fork of a template would draw the same ones."""
    tempfile._name_sequence = None  # type: ignore[attr-defined]
    tempfile.tempdir = None


def open_stdin() -> Any:
    """As Python does at its start."""
    raw = io.FileIO(0, closefd=False)
    raw.name = "<stdin>"
    file: Any = io.TextIOWrapper(io.BufferedReader(raw), "utf-8", "surrogateescape", newline="\n")
    file.mode = "r"
    return file


def set_cpu_count(cpus: int) -> None:
    """PYTHON_CPU_COUNT does this for a new Python, but the template has read it already."""
    if cpus != os.cpu_count():
        os.cpu_count = os.process_cpu_count = lambda: cpus  # type: ignore[attr-defined]


def discount_frames(count: int) -> None:
    """Give a cell as deep a recursion as a script has, under the kernel's own frames."""
    get_limit = sys.getrecursionlimit
    set_limit = sys.setrecursionlimit
    set_limit(get_limit() + count)
    sys.getrecursionlimit = lambda: get_limit() - count
    sys.setrecursionlimit = lambda limit: set_limit(min(limit + count, _LARGEST_C_INT))


def _awaitable(value: Any) -> Any:
    async def ready() -> Any:
        return value

    return ready() if isinstance(value, _JSON_TYPES) else value


@functools.cache
def let_asyncio_take_values() -> None:
    """In `asyncio.run(tool())` and its like, the call is made before the loop starts, and has returned a value."""
    original_run = asyncio.run
    original_gather = asyncio.gather
    original_run_until_complete = asyncio.BaseEventLoop.run_until_complete

    @functools.wraps(original_run)
    def run(main: Any, **options: Any) -> Any:
        return original_run(_awaitable(main), **options)

    @functools.wraps(original_gather)
    def gather(*calls: Any, **options: Any) -> Any:
        return original_gather(*map(_awaitable, calls), **options)

    @functools.wraps(original_run_until_complete)
    def run_until_complete(loop: Any, future: Any) -> Any:
        return original_run_until_complete(loop, _awaitable(future))

    setattr(builtins, AS_AWAITABLE, _awaitable)
    vars(asyncio).update(run=run, gather=gather)
    asyncio.BaseEventLoop.run_until_complete = run_until_complete  # type: ignore[method-assign,assignment]
