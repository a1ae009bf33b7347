"""Carries work to the core loop, and its output back to the caller's own thread or loop.

So a slow `on_output` can hold a cell back, but can never put off its deadline.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import inspect
import itertools
import os
import queue
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from .contract import Listener, Setup
from .result import Chunk
from .text import cut_notice
from .threads import background_loop

_T = TypeVar("_T")
OnOutput = Callable[[Chunk], Any]
_FULL = 2**20


class Mailbox:
    """Filled on the core loop and emptied by the caller. Each counter has one writer."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        self._chunks: deque[Chunk] = deque()
        self._pushed = self._taken = self._cut = 0
        self._hurried = False

    @property
    def is_full(self) -> bool:
        return not self._hurried and self._pushed - self._taken > _FULL

    def hurry(self) -> None:
        self._hurried = True

    def push(self, chunk: Chunk) -> None:
        if self._hurried and self._pushed - self._taken > 4 * _FULL and chunk.kind not in ("error", "notice"):
            self._cut += len(chunk)
            return
        if self._cut:
            cut, self._cut = self._cut, 0
            self.push(Chunk(cut_notice(cut), "notice"))
        self._pushed += _weight(chunk)
        self._chunks.append(chunk)
        if len(self._chunks) == 1:
            self.wake()

    def take(self) -> list[Chunk]:
        """What has come, with neighbouring text joined, so that a slow reader catches up."""
        chunks = []
        while self._chunks:
            chunks.append(self._chunks.popleft())
        self._taken += sum(map(_weight, chunks))
        joined = []
        for kind, group in itertools.groupby(chunks, key=lambda chunk: chunk.kind):
            alike = list(group)
            joined += [Chunk("".join(alike), kind)] if kind in ("stdout", "stderr") else alike
        return joined


def _weight(chunk: Chunk) -> int:
    forms = (chunk.output or {}).get("data", {}).values()
    return 200 + len(chunk) + sum(len(form) if isinstance(form, str) else 10_000 for form in forms)


class Job(Generic[_T]):
    """A coroutine under way on the core loop. Unlike a cancelled future, it is done only once it has unwound."""

    def __init__(self, work: Coroutine[Any, Any, _T]) -> None:
        self.future: concurrent.futures.Future[_T] = concurrent.futures.Future()
        self._loop = background_loop()
        self._loop.call_soon_threadsafe(self._start, work)

    def _start(self, work: Coroutine[Any, Any, _T]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(self._settle)
        _under_way.add(self._task)

    def _settle(self, task: asyncio.Task[_T]) -> None:
        _under_way.discard(task)
        if error := concurrent.futures.CancelledError() if task.cancelled() else task.exception():
            self.future.set_exception(error)
        else:
            self.future.set_result(task.result())

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    async def wait(
        self, *, blocking: bool, mailbox: Mailbox | None = None, on_output: OnOutput | None = None
    ) -> _T:
        """With `blocking`, this blocks the thread and never suspends, so it needs no event loop."""
        wake, woken = _blocking_signal() if blocking else _async_signal()
        self.future.add_done_callback(lambda _: wake())
        if mailbox:
            mailbox.wake = wake
        try:
            while True:
                done = self.future.done()
                for chunk in mailbox.take() if mailbox and on_output else ():
                    if on_output and inspect.isawaitable(pending := on_output(chunk)):
                        await (_await_elsewhere(pending) if blocking else pending)
                if done:
                    return self.future.result()
                await woken()
        except BaseException:  # Ctrl-C, a cancelled task or a failing on_output: the cell goes too.
            self.cancel()
            if blocking:
                concurrent.futures.wait([self.future], timeout=2)
            raise


class Caller:
    """How the user of an interpreter waits: by awaiting, or by blocking a thread."""

    blocking = False

    async def wait(self, job: Job[_T]) -> _T:
        return await job.wait(blocking=self.blocking)

    async def do(self, work: Coroutine[Any, Any, _T]) -> _T:
        return await self.wait(Job(work))

    async def stream(
        self, work: Callable[[Listener | None], Coroutine[Any, Any, _T]], on_output: OnOutput | None
    ) -> _T:
        mailbox = Mailbox() if on_output else None
        return await Job(work(mailbox)).wait(blocking=self.blocking, mailbox=mailbox, on_output=on_output)

    def lend_loop(self, setup: Setup) -> None:
        if setup.toolbox and not self.blocking:
            setup.toolbox.loop = asyncio.get_running_loop()


def close_with(owner: object, close: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Close when `owner` is dropped. At exit there is no need: sandboxes end with their host."""
    pid, loop = os.getpid(), background_loop()

    def close_soon() -> None:
        if os.getpid() == pid:
            loop.call_soon_threadsafe(lambda: Job(close()))

    weakref.finalize(owner, close_soon).atexit = False


async def _await_elsewhere(pending: Any) -> None:
    asyncio.run_coroutine_threadsafe(pending, background_loop("tools")).result()


_under_way: set[asyncio.Task[Any]] = set()  # A loop keeps only weak references to its tasks.
_Signal = tuple[Callable[[], None], Callable[[], Coroutine[Any, Any, None]]]


def _blocking_signal() -> _Signal:
    signals: queue.SimpleQueue[None] = queue.SimpleQueue()

    async def woken() -> None:
        signals.get()

    return lambda: signals.put(None), woken


def _async_signal() -> _Signal:
    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(event.set)

    async def woken() -> None:
        await event.wait()
        event.clear()

    return wake, woken
