"""The background event loops, and threads for work that may block for a long time or for ever."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
import queue
import selectors
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
_Inbox = queue.SimpleQueue[Callable[[], None]]
_IDLE_SECONDS = 10
_lock = threading.Lock()
_loops: dict[str, tuple[asyncio.AbstractEventLoop, selectors.BaseSelector]] = {}
_idle_workers: list[_Inbox] = []
_parents_loops: list[asyncio.AbstractEventLoop] = []  # Kept in a fork, as freeing one would close it.


def background_loop(name: str = "core") -> asyncio.AbstractEventLoop:
    """Deadlines are kept on the core loop, so no code of the caller's ever runs on it."""
    with _lock:
        if name not in _loops:
            selector = selectors.DefaultSelector()
            loop = asyncio.SelectorEventLoop(selector)
            loop.set_exception_handler(_report_unless_exiting)
            _loops[name] = (loop, selector)
            threading.Thread(target=loop.run_forever, name=f"kernelexec-{name}", daemon=True).start()
        return _loops[name][0]


def _report_unless_exiting(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A program need not close an interpreter before it ends. aiohttp would complain of its connections then."""
    if not sys.is_finalizing():
        loop.default_exception_handler(context)


def _forget_in_fork() -> None:
    global _lock
    _lock = threading.Lock()
    for loop, selector in _loops.values():
        selector.close()  # It is shared with the parent, whose watches the child must not remove.
        _parents_loops.append(loop)
    _loops.clear()
    _idle_workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_fork)


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: Any) -> None:
    """From any thread. If the loop has closed, nothing is waiting for the call."""
    try:
        loop.call_soon_threadsafe(callback, *arguments)
    except RuntimeError:
        if not loop.is_closed():
            raise


def in_thread(function: Callable[..., _T], *arguments: Any) -> asyncio.Future[_T]:
    """Like `asyncio.to_thread`, but it never waits for a free thread, and never holds up the program's exit."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[_T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: Any) -> None:
        if not future.done():
            setter(value)

    def work() -> None:
        try:
            value = function(*arguments)
        except BaseException as error:
            # A future cannot hold a StopIteration, and a SystemExit would end the loop.
            is_ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            call_on(loop, settle, future.set_exception, error if is_ordinary else RuntimeError(repr(error)))
        else:
            call_on(loop, settle, future.set_result, value)

    _free_worker().put(functools.partial(contextvars.copy_context().run, work))
    return future


async def off_loop(work: Callable[[], _T]) -> _T:
    """`in_thread` as a coroutine, which can be made on one thread and run on another."""
    return await in_thread(work)


def _free_worker() -> _Inbox:
    try:
        return _idle_workers.pop()
    except IndexError:
        inbox: _Inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="kernelexec-worker", daemon=True).start()
        return inbox


def _work(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
            _idle_workers.append(inbox)
        except queue.Empty:
            try:
                _idle_workers.remove(inbox)
            except ValueError:  # It has just been taken, and its work is on the way.
                continue
            return
