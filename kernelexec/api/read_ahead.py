"""How far `map` runs ahead of its reader. Its methods run on the core loop."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from kernelexec.common.json_cost import cost_of
from kernelexec.common.sizes import MIB, machine_cpus
from kernelexec.export.entries import Output
from kernelexec.result import Result

MOST_BYTES = 128 * MIB  # Of the inputs that wait, and again of the results that have not been read.


class ReadAhead:
    """Cells start in their order. All that have room start in one turn of the loop, and so reach a node together."""

    def __init__(self, width: int) -> None:
        self._free_slots = width
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._unread: dict[int, int] = {}  # Each result's size, by its cell's number.
        self._unread_bytes = 0
        self._next_to_read = 0

    async def run(self, number: int, call: Callable[[], Awaitable[Result]]) -> Result:
        """If one is cancelled, all must be."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((number, turn))
        self._admit()
        await turn
        try:
            result = await call()
            self._unread[number] = _size_of(result)
            self._unread_bytes += self._unread[number]
            return result
        finally:
            self._free_slots += 1
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self._free_slots:
            number, turn = self._waiting[0]
            if self._unread_bytes > MOST_BYTES and number > self._next_to_read:
                return
            self._waiting.popleft()
            if not turn.cancelled():
                self._free_slots -= 1
                turn.set_result(None)

    def note_read(self) -> None:
        self._unread_bytes -= self._unread.pop(self._next_to_read, 0)
        self._next_to_read += 1
        self._admit()


def _is_text(output: Output) -> bool:
    return bool(output["output_type"] == "stream")


def _size_of(result: Result) -> int:
    texts = len(result.stdout) + len(result.stderr) + len(result.code)
    outputs = sum(len(output["text"]) if _is_text(output) else cost_of(output) for output in result.outputs)
    return texts + outputs + sum(len(attachment.data) for attachment in result.attachments)


def cells_at_once(pool_size: int) -> int:
    """Enough to keep the CPUs busy. The backend may be a larger machine than this one, and its pool says so."""
    return min(pool_size, max(2 * machine_cpus(), pool_size // 2))
