"""How a cell ended, and how to say so."""

from __future__ import annotations

import re
import signal
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from ..config import LANGUAGE_NAMES, Settings, size_text
from ..images.spec import R_PACKAGE_ADVICE
from ..result import ErrorInfo, Status

# The limits that a kernel measures for itself. The host counts kills for memory.
_MEASURED_INSIDE = ("disk", "open_files", "processes")


@dataclass(frozen=True)
class Ending:
    status: Status = Status.OK
    exit_code: int = 0
    error: ErrorInfo | None = None
    lost: frozenset[str] = field(default_factory=frozenset)  # The languages whose state has gone.
    line: int | None = None
    limits: frozenset[str] = frozenset()  # The settings whose limits the kernel found itself at.
    lacks_package: bool = False


def from_exit_code(code: int) -> Ending:
    if code == 0:
        return Ending()
    if 0 < code < 256 or not -signal.NSIG < code < 0:
        return Ending(
            Status.ERROR,
            code & 0xFF or 1,
            ErrorInfo("ExitCode", f"The cell exited with code {code & 0xFF or 1}."),
        )
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return crash(f"The cell was killed by {name} ({signal.strsignal(-code)}).", 128 - code)


def crash(message: str, exit_code: int = 128 + signal.SIGKILL) -> Ending:
    return Ending(Status.CRASHED, exit_code, ErrorInfo("Crashed", message))


def from_reply(reply: dict[str, Any], language: str) -> Ending:
    ending = from_exit_code(reply["exit_code"])
    if reply["ename"] and ending.status == Status.ERROR:
        lines = "\n".join(map(str, reply["traceback"]))
        ending = replace(
            ending, error=ErrorInfo(reply["ename"][:200], reply["evalue"][:200_000], lines[:400_000])
        )
    reported = reply["limits"] if isinstance(reply.get("limits"), list) else []
    return replace(
        ending,
        lost=frozenset([language] if reply["state_lost"] else []),
        limits=frozenset(name for name in _MEASURED_INSIDE if name in reported),
        lacks_package=reply.get("lacks_package") is True,
    )


def running_line(stack: str, file_name: str) -> int | None:
    found = re.search(rf'/{re.escape(file_name)}", line ([1-9]\d{{0,8}})', stack)
    return int(found[1]) if found else None


def timed_out(seconds: float, code: str, line: int | None) -> Ending:
    message = f"The cell was stopped at its deadline of {seconds:g} seconds"
    source = code.split("\n")[line - 1 : line] if line else []
    message += f", on line {line}: {source[0].strip()[:200]}" if source else "."
    return Ending(Status.TIMEOUT, 124, ErrorInfo("Timeout", message), line=line if source else None)


def interrupted() -> Ending:
    return Ending(Status.ERROR, 130, ErrorInfo("KeyboardInterrupt", "The cell was interrupted."))


def state_notice(ending: Ending, *, was_stopped: bool, killed_all: bool) -> str | None:
    if ending.lost:
        names = " and ".join(LANGUAGE_NAMES[language] for language in sorted(ending.lost))
        why = "It did not stop when interrupted, so its processes were killed. " if killed_all else ""
        return f"{why}The session's {names} state is lost; the files are still there."
    return "The session's variables and files are kept." if was_stopped else None


def advice(ending: Ending) -> list[str]:
    return [R_PACKAGE_ADVICE] if ending.lacks_package else []


def with_limits(ending: Ending, hit: Counter[str], settings: Settings) -> tuple[Ending, list[str]]:
    """Name each limit that the cell met, by the sandbox's counts and the kernel's measurements."""
    met = ending.limits | set(+hit)
    described = {
        "memory": f"memory limit of {size_text(settings.memory)}, and a process was killed. Raise it with memory=",
        "disk": f"disk limit of {size_text(settings.disk)} or {settings.max_files:,} files. "
        "Raise it with disk= or max_files=",
        "processes": f"limit of {settings.processes} processes and threads. Raise it with processes=",
        "open_files": f"limit of {settings.open_files} open files. Raise it with open_files=",
    } if met else {}  # fmt: skip
    notices = {name: f"The sandbox reached its {words}." for name, words in described.items() if name in met}
    if "memory" in met and ending.status in (Status.ERROR, Status.CRASHED):
        error = ErrorInfo(
            "OutOfMemory", notices.pop("memory"), ending.error.traceback if ending.error else ""
        )
        ending = replace(ending, status=Status.OUT_OF_MEMORY, exit_code=137, error=error)
    return ending, list(notices.values())
