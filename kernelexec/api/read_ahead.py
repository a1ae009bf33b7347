"""How far `map` runs ahead of its reader. Its methods run on the core loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from kernelexec.common.json_cost import cost_of
from kernelexec.common.sizes import MIB, machine_cpus
from kernelexec.export.entries import Output
from kernelexec.result import Result

MOST_BYTES = 128 * MIB  # Of the inputs that wait, and again of the results that have not been read.


class ReadAhead:
    def __init__(self, width: int) -> None:
        self._slots = asyncio.Semaphore(width)
        self._order = asyncio.Lock()
        self._unread: dict[int, int] = {}  # Each result's size, by its cell's number.
        self._next_to_read = 0
        self._has_changed = asyncio.Event()

    async def run(self, number: int, call: Callable[[], Awaitable[Result]]) -> Result:
        async with self._order:
            await self._slots.acquire()
            try:
                while sum(self._unread.values()) > MOST_BYTES and number > self._next_to_read:
                    self._has_changed.clear()
                    await self._has_changed.wait()
            except BaseException:
                self._slots.release()
                raise
        try:
            result = await call()
            self._unread[number] = _size_of(result)
            return result
        finally:
            self._slots.release()

    def note_read(self) -> None:
        self._unread.pop(self._next_to_read, None)
        self._next_to_read += 1
        self._has_changed.set()


def _is_text(output: Output) -> bool:
    return bool(output["output_type"] == "stream")


def _size_of(result: Result) -> int:
    texts = len(result.stdout) + len(result.stderr) + len(result.code)
    outputs = sum(len(output["text"]) if _is_text(output) else cost_of(output) for output in result.outputs)
    return texts + outputs + sum(len(attachment.data) for attachment in result.attachments)


def cells_at_once(pool_size: int) -> int:
    """Enough to keep the CPUs busy. The backend may be a larger machine than this one, and its pool says so."""
    return min(pool_size, max(2 * machine_cpus(), pool_size // 2))
