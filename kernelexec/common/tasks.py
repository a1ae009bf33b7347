"""Tasks that outlive the call that starts them, and so cannot be in an `asyncio.TaskGroup` block."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from kernelexec.common.telemetry import error_name, ignoring

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


def detached_task(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """A task that is no part of the current trace."""
    return asyncio.create_task(work, context=contextvars.Context())


async def seen_out(work: Coroutine[Any, Any, _T], undo: Callable[[_T], Awaitable[Any]] | None = None) -> _T:
    """Await work that must not be stopped halfway. If the caller is cancelled, it goes on, and is then undone."""
    task = asyncio.create_task(work)

    async def wind_up() -> None:
        with ignoring(Exception, _log, "seeing out work whose caller has gone"):
            value = await task
            if undo:
                await undo(value)

    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        _abandoned.start(wind_up())
        raise


class BackgroundTasks:
    """Keeps its tasks alive, logs their failures, and can wait for them all."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = detached_task(work)
        task.set_name(getattr(work, "__qualname__", "unnamed"))
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def adopt_current(self) -> None:
        """Have `wait` cover the running task too."""
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error:
            _log.warning("The background task %s failed with %s", task.get_name(), error_name(error))

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def wait(self) -> None:
        """Also for the tasks that are started meanwhile."""
        while self._tasks:
            await asyncio.wait(self._tasks)


_abandoned = BackgroundTasks()
