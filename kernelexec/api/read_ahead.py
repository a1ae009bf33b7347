"""Runs the cells of `map` ahead of its reader. One that waits has no task yet, and results go back in batches."""

from __future__ import annotations

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from kernelexec.common.json_cost import cost_of
from kernelexec.common.sizes import MIB, machine_cpus
from kernelexec.common.threads import background_loop, call_on
from kernelexec.export.entries import Output
from kernelexec.result import Listener, Result

MOST_BYTES = 128 * MIB  # Of the inputs that wait, and again of the results that have not been read.
_MOST_BATCH_BYTES = 4 * MIB  # A batch counts as unread until the next is asked for.
Call = Callable[[Listener | None], Coroutine[Any, Any, Result]]


class ReadAhead:
    """`add` and `cancel` are for the reader's thread. The rest runs on the core loop."""

    def __init__(self, width: int) -> None:
        self._loop = background_loop()
        self._free_slots = width
        self._waiting: deque[tuple[Call, contextvars.Context]] = deque()
        self._started: deque[asyncio.Task[tuple[Result, int]]] = deque()  # In their order, until they are taken.
        self._unread_bytes = 0
        self._batch_bytes = 0

    def add(self, call: Call) -> None:
        self._waiting.append((call, contextvars.copy_context()))
        if self._free_slots:  # Otherwise the next cell to end will find it.
            call_on(self._loop, self._start_more)

    def cancel(self) -> None:
        call_on(self._loop, self._cancel)

    def _cancel(self) -> None:
        self._waiting.clear()
        for task in self._started:
            task.cancel()
            task.add_done_callback(_dismiss)

    def _start_more(self) -> None:
        """All that have room start in one turn of the loop, and so reach a node together."""
        while self._waiting and self._free_slots and self._unread_bytes <= MOST_BYTES:
            call, context = self._waiting.popleft()
            self._free_slots -= 1
            self._started.append(self._loop.create_task(self._run(call), context=context))

    async def _run(self, call: Call) -> tuple[Result, int]:
        try:
            result = await call(None)
            size = _size_of(result)
            self._unread_bytes += size
            return result, size
        finally:
            self._free_slots += 1
            self._start_more()

    async def take_into(self, batch: deque[Result]) -> None:
        """Add the next cell's result, and those after it that are ready. The last batch must have been read."""
        self._unread_bytes -= self._batch_bytes
        self._start_more()
        result, self._batch_bytes = await self._started.popleft()
        batch.append(result)
        while self._started and _has_succeeded(self._started[0]) and self._batch_bytes < _MOST_BATCH_BYTES:
            result, size = self._started.popleft().result()
            batch.append(result)
            self._batch_bytes += size


def _has_succeeded(task: asyncio.Task[tuple[Result, int]]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


def _dismiss(task: asyncio.Task[tuple[Result, int]]) -> None:
    """Or asyncio would log an error that came after the one that has ended the `map`."""
    if not task.cancelled():
        task.exception()


def _is_text(output: Output) -> bool:
    return bool(output["output_type"] == "stream")


def _size_of(result: Result) -> int:
    texts = len(result.stdout) + len(result.stderr) + len(result.code)
    outputs = sum(len(output["text"]) if _is_text(output) else cost_of(output) for output in result.outputs)
    return texts + outputs + sum(len(attachment.data) for attachment in result.attachments)


def cells_at_once(pool_size: int) -> int:
    """Enough to keep the CPUs busy. The backend may be a larger machine than this one, and its pool says so."""
    return min(pool_size, max(2 * machine_cpus(), pool_size // 2))
