"""Answers a cell's calls to the host's tools. guest/kernels/python/tools.py describes the protocol."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import time
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from kernelexec.common.json_cost import parsed_cost
from kernelexec.common.sizes import KIB, MIB, size_text
from kernelexec.common.telemetry import error_name, span
from kernelexec.execution.cell import Run
from kernelexec.execution.toolbox import Toolbox, ToolRefusedError
from kernelexec.result import ToolCall

TOOL_PORT = 61081
MAX_TOOL_BYTES = 8 * MIB
_log = logging.getLogger(__name__)
_LONGEST_NAME, _LONGEST_ERROR = 200, 4000
# What one result records: calls, bytes of one value, and bytes of all. A tiny value always fits.
_MOST_CALLS, _LARGEST_VALUE, _MOST_BYTES, _TINY_VALUE = 10_000, 256 * KIB, 4 * MIB, 100
_MOST_MEMORY, _TINY_COST = 32 * MIB, KIB  # The same, for what they take once they are parsed.


class _Record:
    """One cell's tool calls, within the bounds above."""

    def __init__(self) -> None:
        self.calls: list[ToolCall] = []
        self.unrecorded = 0
        self._bytes_left = _MOST_BYTES
        self._memory_left = _MOST_MEMORY

    def begin(self, name: str, arguments: bytes) -> int | None:
        """A call is noted before it runs, so that a tool that hangs is in the result too."""
        if len(self.calls) >= _MOST_CALLS:
            self.unrecorded += 1
            return None
        fits, value = self._parsed(arguments)
        self.calls.append(ToolCall(name, value, error="The call had not returned when the cell ended.", complete=fits))
        return len(self.calls) - 1

    def end(self, index: int, answer: bytes, error: str | None, seconds: float) -> None:
        call = self.calls[index]
        fits, value = self._parsed(answer)
        self.calls[index] = replace(
            call, result=value, error=error, duration_ms=seconds * 1000, complete=call.complete and fits
        )

    def _parsed(self, text: bytes) -> tuple[bool, Any]:
        """Whether there is room for a value, and the value."""
        if len(text) > min(_LARGEST_VALUE, max(self._bytes_left, _TINY_VALUE)):
            return False, None
        cost = parsed_cost(text)
        if cost > max(self._memory_left, _TINY_COST):
            return False, None
        self._bytes_left -= len(text)
        self._memory_left -= cost
        try:
            return True, from_json(text, allow_inf_nan=False)
        except ValueError:
            return True, text.decode(errors="replace").strip()


class ToolServer:
    def __init__(self, toolbox: Toolbox, concurrency: int) -> None:
        self._toolbox = toolbox
        self._slots = asyncio.Semaphore(concurrency)
        self._record = _Record()
        self._running: set[asyncio.Task[bytes]] = set()
        self._context = contextvars.Context()

    def join_trace(self) -> None:
        """Calls from now on belong to the current trace, though they come over an older connection."""
        self._context = contextvars.copy_context()

    def hand_over(self, run: Run) -> None:
        """Give the run the calls since the last cell. Those that nothing can wait for any more are cancelled."""
        if run.cell.is_last or run.was_interrupted:
            for task in self._running:
                task.cancel()
        record = self._record
        self._record = _Record()
        run.tool_calls = record.calls
        if record.unrecorded:
            run.transcript.add_cut(f"{record.unrecorded:,} further tool calls are not recorded in the result.")

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer the calls on one connection, one after another."""
        while True:
            try:
                line = await reader.readuntil(b"\n")
            except asyncio.IncompleteReadError:
                return
            except asyncio.LimitOverrunError:
                await _skip_line(reader)
                writer.write(f"error A tool's arguments may take at most {size_text(MAX_TOOL_BYTES)}.\n".encode())
                continue
            task = asyncio.create_task(self._answer(line), context=self._context.copy())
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
        head, _, arguments = line.partition(b" ")
        name = head[:_LONGEST_NAME].decode(errors="replace")
        async with self._slots:
            record = self._record
            index = record.begin(name, arguments)
            started = time.perf_counter()
            answer, error = await self._call(name, arguments)
            if index is not None:
                record.end(index, answer, error, time.perf_counter() - started)
        return b"ok %b\n" % answer if error is None else f"error {error}\n".encode()

    async def _call(self, name: str, arguments: bytes) -> tuple[bytes, str | None]:
        """The result as JSON, and the error as one line."""
        logged_name = name if name in self._toolbox.descriptions else "(unknown)"  # Or it would be the cell's text.
        try:
            with span("tool", tool=logged_name):
                answer = await self._toolbox.call(name, arguments)
            if len(answer) > MAX_TOOL_BYTES:
                raise ToolRefusedError(f"The result of {name} is over {size_text(MAX_TOOL_BYTES)}.")
        except Exception as error:
            _log.debug("The tool %s failed with %s", logged_name, error_name(error))
            return b"null", reason_for(name, error)
        return answer, None


def reason_for(name: str, error: Exception) -> str:
    """What the cell is told of a tool's failure, as one line."""
    reason = str(error) if isinstance(error, ToolRefusedError) else f"{name}: {type(error).__name__}: {error}"
    return " ".join(reason[:_LONGEST_ERROR].encode(errors="replace").decode().split())


async def _skip_line(reader: asyncio.StreamReader) -> None:
    data = await reader.read(64 * KIB)
    while data and not data.endswith(b"\n"):
        data = await reader.read(64 * KIB)
