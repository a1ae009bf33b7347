"""Runs one cell against its deadline."""

from __future__ import annotations

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kernelexec.common.languages import LANGUAGES
from kernelexec.common.names import cell_file_name
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.execution import outcome
from kernelexec.execution.kernel import Kernel, Reply
from kernelexec.execution.outcome import Outcome
from kernelexec.execution.source import Source
from kernelexec.execution.transcript import Transcript
from kernelexec.result import ToolCall
from kernelexec.sandbox.protocol import KILLED

# How long an interrupted cell has to stop. A call's is what is left of 250 ms after the kill itself.
_SESSION_GRACE_SECONDS = 1.13
_CALL_GRACE_SECONDS = 0.18
_POSITION_SECONDS = 0.13  # Of the grace, this much may go on learning the running line.
_START_POLL_SECONDS = 0.002
_MOST_FAULTS, _LONGEST_FAULT = 10, 200
_SHORTEST_EXTENSION_SECONDS = 0.01
CpuWaits = Callable[[], Mapping[str, float]]


@dataclass(frozen=True)
class Cell:
    source: Source
    number: int
    settings: Settings
    in_session: bool
    is_last: bool  # After the last cell, a kernel ends as a script does.
    kernel_setup: dict[str, Any]  # Empty, unless this is the kernel's first cell.
    file_tag: str

    @property
    def code(self) -> str:
        return self.source.code

    @functools.cached_property
    def file_name(self) -> str:
        return cell_file_name(self.code, self.number, LANGUAGES[self.settings.language].suffixes[0], self.file_tag)

    @property
    def metadata(self) -> dict[str, Any]:
        """All that its kernel is told, beside the code."""
        source, extras = self.source, self.source.extras
        return {
            "number": self.number,
            "file": self.file_name,
            "last": self.is_last,
            "has_stdin": bool(source.stdin),
            "args": source.args,
            "script": source.script,
            "env": extras.env,
            "table_cells": self.settings.max_table_cells if extras.table_cells is None else extras.table_cells,
            "imitates_e2b": extras.imitates_e2b,
            **self.kernel_setup,
        }

    @property
    def budget_seconds(self) -> float:
        return self.source.extras.seconds or self.settings.budget(session=self.in_session)

    @property
    def grace_seconds(self) -> float:
        return _SESSION_GRACE_SECONDS if self.in_session else _CALL_GRACE_SECONDS


@dataclass
class Run:
    """What is known of a cell that has been sent to its kernel."""

    cell: Cell
    transcript: Transcript
    started_at: float = field(default_factory=time.time)
    seconds: float = 0
    outcome: Outcome = field(default_factory=Outcome)
    has_begun: bool = False
    was_interrupted: bool = False
    is_still_running: bool = False  # It has had its grace, and must be killed.
    limits_hit: Counter[str] = field(default_factory=Counter)  # By the sandbox's own counts.
    tool_calls: list[ToolCall] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # What the kernel passed over, for the log.

    @property
    def limits_reached(self) -> frozenset[str]:
        return self.outcome.limits.union(+self.limits_hit)


async def drive(
    cell: Cell, kernel: Kernel, transcript: Transcript, stop_request: asyncio.Future[None], cpu_waits: CpuWaits
) -> Run:
    """Return once the cell has ended, or has been interrupted at its deadline or by `stop_request`."""
    run = Run(cell, transcript)
    waits_before = cpu_waits() if cell.source.extras.excused_seconds else None
    started = time.perf_counter()
    reply = kernel.execute(cell.code, cell.metadata)
    await _first_of(reply, stop_request, seconds=cell.budget_seconds)
    while waits_before is not None and not (reply.done() or stop_request.done()):
        seconds_left = await _excused_budget(cell, waits_before, cpu_waits) - (time.perf_counter() - started)
        if seconds_left <= 0:
            break
        await _first_of(reply, stop_request, seconds=max(seconds_left, _SHORTEST_EXTENSION_SECONDS))
    run.seconds = time.perf_counter() - started
    if not reply.done() and kernel.exit_code is not None:
        await reply  # It has died, and its last output is on the way.

    if reply.done():
        run.outcome = _own_outcome(reply.result(), kernel, cell)
    elif cell.source.extras.has_grace or stop_request.done():
        await _interrupt(run, kernel, reply, was_requested=stop_request.done())
    else:
        run.was_interrupted = run.is_still_running = True
        run.outcome = outcome.timed_out(cell.budget_seconds, cell.code, line=None)
    run.has_begun = kernel.has_begun
    run.faults = _faults_in(reply)
    return run


async def _excused_budget(cell: Cell, waits_before: Mapping[str, float], cpu_waits: CpuWaits) -> float:
    """Longer by what one of the sandbox's threads has waited for a CPU. A sleep earns nothing."""
    waits = await in_thread(cpu_waits)
    longest = max((seconds - waits_before.get(thread, 0) for thread, seconds in waits.items()), default=0)
    return min(cell.budget_seconds + min(longest, cell.source.extras.excused_seconds), cell.settings.max_timeout)


async def _first_of(*futures: asyncio.Future[Any], seconds: float) -> None:
    await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)


async def _interrupt(run: Run, kernel: Kernel, reply: Reply, *, was_requested: bool) -> None:
    """Give the cell its grace, to close its files and finish its plots."""
    cell = run.cell
    run.was_interrupted = True
    run.transcript.end_backpressure()
    end = time.monotonic() + cell.grace_seconds

    position = kernel.process.ask_position()
    await _first_of(position, reply, seconds=_POSITION_SECONDS)
    while not (kernel.has_begun or reply.done()) and time.monotonic() < end:  # A signal would be lost until then.
        await asyncio.sleep(_START_POLL_SECONDS)
    if not reply.done():
        kernel.process.interrupt()
        await _first_of(reply, seconds=(end - time.monotonic()) / 2)
    if not reply.done():
        kernel.process.warn_of_kill()
        await _first_of(reply, seconds=end - time.monotonic())

    run.is_still_running = not reply.done()
    own = _own_outcome(reply.result(), kernel, cell) if reply.done() else Outcome()
    line = own.line or outcome.running_line(position.result() if position.done() else "", cell.file_name)
    stopped = outcome.interrupted() if was_requested else outcome.timed_out(cell.budget_seconds, cell.code, line)
    run.outcome = replace(stopped, lost=own.lost, limits=own.limits)


def _own_outcome(reply: dict[str, Any] | None, kernel: Kernel, cell: Cell) -> Outcome:
    if kernel.broke_protocol:
        return outcome.crash("The kernel sent a malformed message, and was killed.")
    if reply is None:
        return outcome.from_exit_code(KILLED if kernel.exit_code is None else kernel.exit_code)
    return outcome.from_reply(reply, cell.settings.language)


def _faults_in(reply: Reply) -> list[str]:
    faults = (reply.result() or {}).get("faults") if reply.done() else None
    return [str(fault)[:_LONGEST_FAULT] for fault in faults[:_MOST_FAULTS]] if isinstance(faults, list) else []
