"""Answers a cell's calls to the host's tools. guest/kernels/python_tools.py describes the protocol."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from pydantic_core import from_json

from ..config import size_text
from ..result import ToolCall
from ..tools import Toolbox, ToolRefusedError

TOOL_PORT = 61081
MAX_TOOL_BYTES = 8 * 2**20
_MOST_RECORDED = 10_000
_LARGEST_RECORDED, _RECORD_BYTES = 2**18, 2**22


class ToolServer:
    def __init__(self, toolbox: Toolbox, concurrency: int) -> None:
        self.calls: list[ToolCall] = []
        self.unrecorded = 0
        self._room = _RECORD_BYTES
        self._toolbox = toolbox
        self._slots = asyncio.Semaphore(concurrency)
        self._running: set[asyncio.Task[bytes]] = set()

    def end_cell(self, *, abandon: bool) -> list[ToolCall]:
        """The calls since the last cell. Those of a cell that was stopped are given up."""
        for task in self._running if abandon else ():
            task.cancel()
        calls, self.calls, self.unrecorded = self.calls, [], 0
        self._room = _RECORD_BYTES
        return calls

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            try:
                line = await reader.readuntil(b"\n")
            except asyncio.IncompleteReadError:
                return
            except asyncio.LimitOverrunError:
                while (data := await reader.read(1 << 16)) and not data.endswith(b"\n"):
                    pass
                writer.write(
                    f"error A tool's arguments may take at most {size_text(MAX_TOOL_BYTES)}.\n".encode()
                )
                continue
            task = asyncio.create_task(self._answer(line))
            self._running.add(task)
            try:
                await asyncio.wait([task])
            finally:
                self._running.discard(task)
                task.cancel()
            if task.cancelled():
                return
            writer.write(task.result())
            await writer.drain()

    async def _answer(self, line: bytes) -> bytes:
        head, _, body = line.partition(b" ")
        name = head[:200].decode(errors="replace")
        async with self._slots:
            calls, index, started = self.calls, len(self.calls), time.perf_counter()
            has_arguments, arguments = self._recorded(body)
            # Noted before it runs, so that a tool that hangs is in the result too.
            if index < _MOST_RECORDED:
                calls.append(
                    ToolCall(name, arguments, error="The call had not returned when the cell ended.")
                )
            else:
                self.unrecorded += 1
            answer, error = b"null", None
            try:
                answer = await self._toolbox.call(name, body)
                if len(answer) > MAX_TOOL_BYTES:
                    raise ToolRefusedError(f"The result of {name} is over {size_text(MAX_TOOL_BYTES)}.")
            except Exception as failure:
                reason = (
                    failure
                    if isinstance(failure, ToolRefusedError)
                    else f"{name}: {type(failure).__name__}: {failure}"
                )
                answer, error = (
                    b"null",
                    " ".join(str(reason)[:4000].encode(errors="replace").decode().split()),
                )
            if index < _MOST_RECORDED:
                (has_result, result), elapsed = self._recorded(answer), (time.perf_counter() - started) * 1000
                calls[index] = ToolCall(name, arguments, result, error, elapsed, has_arguments and has_result)
        return b"ok %b\n" % answer if error is None else f"error {error}\n".encode()

    def _recorded(self, text: bytes) -> tuple[bool, Any]:
        """Whether there is room in the record for a value, and the value."""
        if len(text) > min(_LARGEST_RECORDED, max(self._room, 100)):
            return False, None
        self._room -= len(text)
        try:
            return True, from_json(text, allow_inf_nan=False)
        except ValueError:
            return True, text.decode(errors="replace").strip()
