"""The background event loops, and threads for work that may block for a long time or for ever."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import selectors
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
_IDLE_SECONDS = 10
_lock = threading.Lock()
_loops: dict[str, tuple[asyncio.AbstractEventLoop, selectors.BaseSelector]] = {}
_idle: list[queue.SimpleQueue[Callable[[], None]]] = []
_inherited: list[object] = []


def background_loop(name: str = "core") -> asyncio.AbstractEventLoop:
    """Deadlines are kept on the core loop, so no code of the caller's ever runs on it."""
    with _lock:
        if name not in _loops:
            selector = selectors.DefaultSelector()
            _loops[name] = (asyncio.SelectorEventLoop(selector), selector)
            threading.Thread(
                target=_loops[name][0].run_forever, name=f"kernelexec-{name}", daemon=True
            ).start()
        return _loops[name][0]


def _forget_in_fork() -> None:
    global _lock
    _lock = threading.Lock()
    for loop, selector in _loops.values():
        selector.close()  # It is shared with the parent, whose watches the child must not remove.
        _inherited.append(loop)
    _loops.clear()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_fork)


def in_thread(function: Callable[..., _T], *arguments: Any) -> asyncio.Future[_T]:
    """Like `asyncio.to_thread`, but it never waits for a free thread, and never holds up the program's exit."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[_T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: Any) -> None:
        if not future.done():
            setter(value)

    def work() -> None:
        try:
            outcome: tuple[Any, Any] = (future.set_result, function(*arguments))
        except BaseException as error:
            # A future cannot hold a StopIteration, and a SystemExit would end the loop.
            plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            outcome = (future.set_exception, error if plain else RuntimeError(repr(error)))
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(settle, *outcome)

    try:
        _idle.pop().put(work)
    except IndexError:
        inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        inbox.put(work)
        threading.Thread(target=_serve, args=(inbox,), name="kernelexec-worker", daemon=True).start()
    return future


async def off_loop(work: Callable[[], _T]) -> _T:
    return await in_thread(work)


def _serve(inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
            _idle.append(inbox)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # Unless it has just been given work.
                _idle.remove(inbox)
                return
