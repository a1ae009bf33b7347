"""Runs one cell against its deadline, and makes its Result."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..config import Settings
from ..result import Chunk, Output, Result, ToolCall
from ..sandbox.runtime import Sandbox
from ..text import plain
from . import ending, report
from .attachments import Collected
from .kernel import Kernel
from .transcript import Transcript

GRACE_SECONDS = 1.0
_POSITION_SECONDS = 0.13


@dataclass(frozen=True)
class Cell:
    code: str
    number: int
    settings: Settings
    last: bool
    claim: dict[str, Any]  # What the kernel must set up first.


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
    metadata = {"number": cell.number, "last": cell.last, **cell.claim}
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
    if stop.done():
        run.ending = ending.interrupted()
    else:
        stack = ""
        with contextlib.suppress(TimeoutError):
            stack = await asyncio.wait_for(kernel.position(), _POSITION_SECONDS)
        run.ending = ending.timed_out(budget, cell.code, ending.running_line(stack, cell.number))
    if cell.last:
        return run
    try:
        async with asyncio.timeout(GRACE_SECONDS):
            while not (kernel.has_begun or reply.done()):
                await asyncio.sleep(0.002)
            if not reply.done():
                kernel.interrupt()
            own = _own_ending(await asyncio.shield(reply), kernel, cell)
        late_line = (reply.result() or {}).get("line")
        if (
            run.ending.status == "timeout"
            and not run.ending.line
            and isinstance(late_line, int)
            and late_line > 0
        ):
            run.ending = ending.timed_out(budget, cell.code, late_line)
        run.ending = replace(run.ending, lost=own.lost)
    except TimeoutError:
        run.killed_all = True
        await sandbox.stop_processes()
    return run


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
    complaints = (
        stderr[-20_000:] + stdout[-2000:] + (run.ending.error.traceback[-20_000:] if run.ending.error else "")
    )
    end, notices = ending.with_limits(run.ending, run.limits_hit, complaints, settings)
    notices += [*ending.advice(end), *transcript.notices, *filter(None, [collected.notice])]
    closing = [Chunk(f"[{notice}]\n", "notice") for notice in notices]
    error = end.error and replace(end.error, traceback=plain(end.error.traceback))
    if error:
        lines = report.error_text(error).split("\n")
        failure = {"output_type": "error", "ename": error.name, "evalue": error.message, "traceback": lines}
        closing.insert(0, Chunk("\n".join([*lines, ""]), "error", failure))
    text, was_cut = report.model_text(
        outputs, collected.names, closing, settings.max_output_chars, transcript.log.cut
    )
    cuts = (
        was_cut,
        transcript.truncated,
        collected.notice,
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
