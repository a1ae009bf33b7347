"""Runs one cell against its deadline, and makes its Result."""

from __future__ import annotations

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..config import Settings
from ..names import cell_file_name
from ..result import Chunk, Output, Result, ToolCall
from ..sandbox.runtime import Sandbox
from ..text import plain
from . import ending, report
from .attachments import Collected
from .kernel import Kernel
from .transcript import Transcript

# How long an interrupted cell has to stop. A call's is what is left of 250 ms after the kill itself.
_SESSION_GRACE_SECONDS = 1.13
_CALL_GRACE_SECONDS = 0.18
_POSITION_SECONDS = 0.13
_SUFFIXES = {"python": ".py", "r": ".R", "bash": ".sh"}
_KILLED_NOTICE = "It did not stop when interrupted, and was killed. Data that it had not written out is lost."


@dataclass(frozen=True)
class Cell:
    code: str
    number: int
    settings: Settings
    last: bool
    claim: dict[str, Any]  # What the kernel must set up first.

    @functools.cached_property
    def file_name(self) -> str:
        return cell_file_name(self.code, self.number, _SUFFIXES[self.settings.language])


@dataclass
class Run:
    started_at: float
    seconds: float = 0
    ending: ending.Ending = field(default_factory=ending.Ending)
    was_stopped: bool = False
    killed_all: bool = False
    limits_hit: Counter[str] = field(default_factory=Counter)
    tool_calls: list[ToolCall] = field(default_factory=list)


async def drive(
    cell: Cell, kernel: Kernel, sandbox: Sandbox, transcript: Transcript, stop: asyncio.Future[None]
) -> Run:
    """Return once the cell has ended, or is past its deadline or `stop` and has been dealt with."""
    run, started = Run(time.time()), time.perf_counter()
    budget = cell.settings.budget(session=not cell.last)
    metadata = {"number": cell.number, "file": cell.file_name, "last": cell.last, **cell.claim}
    reply = kernel.request("execute_request", {"code": cell.code}, metadata)
    waits: list[asyncio.Future[Any]] = [reply, stop]
    await asyncio.wait(waits, timeout=budget, return_when=asyncio.FIRST_COMPLETED)
    run.seconds = time.perf_counter() - started
    if not reply.done() and kernel.exit_code is not None:
        await reply  # It has died, and its last output is on the way.
    if reply.done():
        run.ending = _own_ending(reply.result(), kernel, cell)
        return run

    run.was_stopped = True
    transcript.stop_waiting_for_listener()
    was_asked_to_stop = stop.done()
    line = await _interrupt(cell, kernel, reply)
    run.ending = ending.interrupted() if was_asked_to_stop else ending.timed_out(budget, cell.code, line)
    if reply.done():
        own = _own_ending(reply.result(), kernel, cell)
        run.ending = replace(run.ending, lost=own.lost, limits=own.limits)
    elif cell.last:  # Its session ends every process next.
        transcript.add_notice(_KILLED_NOTICE)
    else:
        run.killed_all = True
        await sandbox.stop_processes()
    return run


async def _interrupt(cell: Cell, kernel: Kernel, reply: asyncio.Future[dict[str, Any] | None]) -> int | None:
    """Give the cell its grace to close its files and finish its plots. Return the line that it was on."""
    clock = asyncio.get_running_loop().time
    end = clock() + (_CALL_GRACE_SECONDS if cell.last else _SESSION_GRACE_SECONDS)
    position = kernel.position()
    waits: list[asyncio.Future[Any]] = [position, reply]
    await asyncio.wait(waits, timeout=_POSITION_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    while not (kernel.has_begun or reply.done()) and clock() < end:
        await asyncio.sleep(0.002)
    if not reply.done():
        kernel.interrupt()
        await asyncio.wait([reply], timeout=(end - clock()) / 2)
    if not reply.done():
        kernel.warn_of_kill()
        await asyncio.wait([reply], timeout=end - clock())

    late_line = (reply.result() or {}).get("line") if reply.done() else None
    if isinstance(late_line, int) and late_line > 0:
        return late_line
    return ending.running_line(position.result(), cell.file_name) if position.done() else None


def _own_ending(reply: dict[str, Any] | None, kernel: Kernel, cell: Cell) -> ending.Ending:
    if kernel.broke_protocol:
        return ending.crash("The kernel sent a malformed message, and was killed.")
    if reply is None:
        return ending.from_exit_code(-9 if kernel.exit_code is None else kernel.exit_code)
    return ending.from_reply(reply, cell.settings.language)


def build_result(
    cell: Cell, run: Run, transcript: Transcript, collect: Callable[[list[Output]], Collected]
) -> tuple[Result, list[Chunk]]:
    """The result, and the closing lines that its listener has yet to hear. This blocks."""
    settings, outputs = cell.settings, transcript.outputs()
    collected = collect(outputs)
    stdout, stderr = (transcript.streams[name].text() for name in ("stdout", "stderr"))
    end, notices = ending.with_limits(run.ending, run.limits_hit, settings)
    notices += [
        *ending.advice(end),
        *transcript.notices,
        *filter(None, [collected.left_out, collected.outside]),
    ]
    closing = [Chunk(f"[{notice}]\n", "notice") for notice in notices]
    error = end.error and replace(end.error, traceback=plain(end.error.traceback))
    if error:
        lines = report.error_text(error).split("\n")
        failure = {"output_type": "error", "ename": error.name, "evalue": error.message, "traceback": lines}
        closing.insert(0, Chunk("\n".join([*lines, ""]), "error", failure))
    text, was_cut = report.model_text(
        outputs, collected.display_texts, closing, settings.max_output_chars, transcript.log.cut
    )
    cuts = (
        was_cut,
        transcript.truncated,
        collected.left_out,
        transcript.log.cut,
        *(s.cut for s in transcript.streams.values()),
    )
    result = Result(
        status=end.status,
        exit_code=end.exit_code,
        output=text,
        stdout=stdout,
        stderr=stderr,
        outputs=[*outputs, *(chunk.output for chunk in closing if chunk.output)],
        error=error,
        attachments=collected.attachments,
        duration_ms=round(run.seconds * 1000, 3),
        truncated=any(cuts),
        state_lost=bool(end.lost),
        line=end.line,
        tool_calls=run.tool_calls,
        language=settings.language,
        started_at=run.started_at,
        secrets=settings.env,
    )
    return result, closing
