"""Carries work to the core loop, and its output back to the caller's own thread or loop.

So a slow `on_output` can hold a cell back, but can never put off its deadline.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import os
import queue
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from kernelexec.backends.output_queue import OutputQueue
from kernelexec.backends.protocol import SandboxRequest
from kernelexec.common.threads import background_loop, call_on
from kernelexec.result import Chunk, Listener

_T = TypeVar("_T")
OnOutput = Callable[[Chunk], Any]
_UNWIND_SECONDS = 2
_running: set[asyncio.Task[Any]] = set()  # A loop keeps only weak references to its tasks.


class CoreTask(Generic[_T]):
    """A coroutine under way on the core loop. Unlike a cancelled future, it is done only once it has unwound."""

    def __init__(self, work: Coroutine[Any, Any, _T]) -> None:
        self.future: concurrent.futures.Future[_T] = concurrent.futures.Future()
        self._loop = background_loop()
        self._loop.call_soon_threadsafe(self._start, work)

    def _start(self, work: Coroutine[Any, Any, _T]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(self._settle)
        _running.add(self._task)

    def _settle(self, task: asyncio.Task[_T]) -> None:
        _running.discard(task)
        error = concurrent.futures.CancelledError() if task.cancelled() else task.exception()
        if error:
            self.future.set_exception(error)
        else:
            self.future.set_result(task.result())

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())


class _ThreadWaker:
    """Waits by blocking the thread. It never suspends, so it needs no event loop."""

    def __init__(self) -> None:
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        self._signals.put(None)

    async def wait(self) -> None:
        self._signals.get()

    async def finish(self, awaitable: Any) -> None:
        asyncio.run_coroutine_threadsafe(awaitable, background_loop("tools")).result()


class _LoopWaker:
    """Waits on the caller's event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()

    def wake(self) -> None:
        call_on(self._loop, self._event.set)

    async def wait(self) -> None:
        await self._event.wait()
        self._event.clear()

    async def finish(self, awaitable: Any) -> None:
        await awaitable


class Portal:
    """How the user of an interpreter waits for the core loop: by awaiting, or by blocking a thread."""

    def __init__(self) -> None:
        self.is_blocking = False

    async def call(self, work: Coroutine[Any, Any, _T]) -> _T:
        return await self.wait(CoreTask(work))

    async def stream(
        self, work: Callable[[Listener | None], Coroutine[Any, Any, _T]], on_output: OnOutput | None
    ) -> _T:
        if on_output is None:
            return await self.call(work(None))
        output = OutputQueue()
        return await self.wait(CoreTask(work(output)), output, on_output)

    async def wait(
        self, task: CoreTask[_T], output: OutputQueue | None = None, on_output: OnOutput | None = None
    ) -> _T:
        waker = _ThreadWaker() if self.is_blocking else _LoopWaker()
        task.future.add_done_callback(lambda _: waker.wake())
        if output:
            output.wake = waker.wake
        try:
            while True:
                is_done = task.future.done()  # Asked first, so that no output can follow the last look.
                if output and on_output:
                    await _deliver(output.take(), on_output, waker)
                if is_done:
                    return task.future.result()
                await waker.wait()
        except BaseException:  # Ctrl-C, a cancelled task or a failing on_output: the cell goes too.
            task.cancel()
            if self.is_blocking:
                concurrent.futures.wait([task.future], timeout=_UNWIND_SECONDS)
            raise

    def lend_loop(self, request: SandboxRequest) -> None:
        """Async tools run on the loop of an async caller, where their clients and locks live."""
        if request.toolbox and not self.is_blocking:
            request.toolbox.loop = asyncio.get_running_loop()


async def _deliver(chunks: list[Chunk], on_output: OnOutput, waker: _ThreadWaker | _LoopWaker) -> None:
    for chunk in chunks:
        returned = on_output(chunk)
        if inspect.isawaitable(returned):
            await waker.finish(returned)


def run_without_loop(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine whose `Portal` blocks. It never suspends, so this works inside a running loop too."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        value: _T = done.value
        return value
    coroutine.close()
    raise RuntimeError("A blocking call tried to suspend.")


def close_when_dropped(owner: object, close: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """At exit there is no need, as sandboxes end with their host."""
    pid = os.getpid()
    loop = background_loop()

    def close_soon() -> None:
        if os.getpid() == pid:
            loop.call_soon_threadsafe(lambda: CoreTask(close()))

    weakref.finalize(owner, close_soon).atexit = False
