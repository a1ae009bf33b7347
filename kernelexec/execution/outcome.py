"""How a cell ended, and how to say so."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, replace
from typing import Any

from kernelexec.common.languages import LANGUAGES
from kernelexec.common.sizes import size_text
from kernelexec.config import Settings
from kernelexec.result import ErrorInfo, Status

# The codes that a shell and `timeout` would give. Until then, a signal is a negative code.
_SIGNAL_BASE = 128
_TIMED_OUT = 124
# The limits that a kernel measures for itself. The host counts kills for memory.
_MEASURED_INSIDE = ("disk", "open_files", "processes")
# In characters, as these come from the cell.
_LONGEST_NAME, _LONGEST_MESSAGE, _LONGEST_TRACEBACK, _LONGEST_LINE = 200, 200_000, 400_000, 200


@dataclass(frozen=True)
class Outcome:
    status: Status = Status.OK
    exit_code: int = 0
    error: ErrorInfo | None = None
    lost: frozenset[str] = frozenset()  # The languages whose state has gone.
    line: int | None = None  # Where it was interrupted.
    limits: frozenset[str] = frozenset()  # The settings whose limits the kernel found itself at.
    lacks_package: bool = False


def from_exit_code(code: int) -> Outcome:
    if code == 0:
        return Outcome()
    if -signal.NSIG < code < 0:
        number = -code
        name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
        return crash(f"The cell was killed by {name} ({signal.strsignal(number)}).", number)
    code = code % 256 or 1
    return Outcome(Status.ERROR, code, ErrorInfo("ExitCode", f"The cell exited with code {code}."))


def crash(message: str, signal_number: int = signal.SIGKILL) -> Outcome:
    return Outcome(Status.CRASHED, _SIGNAL_BASE + signal_number, ErrorInfo("Crashed", message))


def from_reply(reply: dict[str, Any], language: str) -> Outcome:
    outcome = from_exit_code(reply["exit_code"])
    error = outcome.error
    if reply["ename"] and outcome.status == Status.ERROR:
        traceback = "\n".join(map(str, reply["traceback"]))
        error = ErrorInfo(
            reply["ename"][:_LONGEST_NAME], reply["evalue"][:_LONGEST_MESSAGE], traceback[:_LONGEST_TRACEBACK]
        )
    limits = reply["limits"] if isinstance(reply.get("limits"), list) else []
    line = reply.get("line")
    return replace(
        outcome,
        error=error,
        lost=frozenset([language] if reply["state_lost"] else []),
        line=line if isinstance(line, int) and line > 0 else None,
        limits=measured_inside(limits),
        lacks_package=reply.get("lacks_package") is True,
    )


def measured_inside(reported: list[Any]) -> frozenset[str]:
    return frozenset(name for name in _MEASURED_INSIDE if name in reported)


def not_started(language: str, limits: frozenset[str]) -> Outcome:
    message = f"The cell did not run, as {LANGUAGES[language].title} could not start. Make room from another language."
    return Outcome(Status.ERROR, 1, ErrorInfo("NotStarted", message), limits=limits)


def running_line(stack: str, file_name: str) -> int | None:
    found = re.search(rf'/{re.escape(file_name)}", line ([1-9]\d{{0,8}})', stack)
    return int(found[1]) if found else None


def timed_out(seconds: float, code: str, line: int | None) -> Outcome:
    message = f"The cell was stopped at its deadline of {seconds:g} seconds"
    lines = code.split("\n")
    if line is None or line > len(lines):
        return Outcome(Status.TIMEOUT, _TIMED_OUT, ErrorInfo("Timeout", f"{message}."))
    message += f", on line {line}: {lines[line - 1].strip()[:_LONGEST_LINE]}"
    return Outcome(Status.TIMEOUT, _TIMED_OUT, ErrorInfo("Timeout", message), line=line)


def interrupted() -> Outcome:
    error = ErrorInfo("KeyboardInterrupt", "The cell was interrupted.")
    return Outcome(Status.ERROR, _SIGNAL_BASE + signal.SIGINT, error)


def with_limits(outcome: Outcome, reached: frozenset[str], settings: Settings) -> tuple[Outcome, list[str]]:
    """The outcome in the light of the limits that were reached, and a notice for each that it does not name."""
    notices = {name: _limit_notice(name, settings) for name in sorted(reached)}
    cause = next((name for name in ("memory", "total_memory") if name in reached), None)
    if cause and outcome.status in (Status.ERROR, Status.CRASHED):
        traceback = outcome.error.traceback if outcome.error else ""
        error = ErrorInfo("OutOfMemory", notices.pop(cause), traceback)
        outcome = replace(outcome, status=Status.OUT_OF_MEMORY, exit_code=_SIGNAL_BASE + signal.SIGKILL, error=error)
    return outcome, list(notices.values())


def _limit_notice(name: str, settings: Settings) -> str:
    if name == "total_memory":
        return (
            "The memory that all sandboxes share ran out while this one was growing, and it was stopped. It had not "
            "reached its own limit. Use less, or try again later; total_memory= and the machine set that limit."
        )
    if name == "disk" and settings.room_for_files < settings.disk:
        return (
            f"The sandbox's files reached the {size_text(settings.room_for_files)} that its memory limit of "
            f"{size_text(settings.memory)} leaves them, or {settings.max_files:,} files. "
            "Raise it with memory= or max_files=."
        )
    limits = {
        "memory": f"memory limit of {size_text(settings.memory)}, and a process was killed",
        "disk": f"disk limit of {size_text(settings.disk)} or {settings.max_files:,} files",
        "processes": f"limit of {settings.processes} processes and threads",
        "open_files": f"limit of {settings.open_files} open files",
    }
    keywords = "disk= or max_files=" if name == "disk" else f"{name}="
    return f"The sandbox reached its {limits[name]}. Raise it with {keywords}."
