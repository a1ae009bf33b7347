"""Interrupts a shell, and also the command that it was just starting.

Bash runs a trap only once its command has ended. A signal that comes as it forks never reaches that command.
"""

import contextlib
import os
import signal
from pathlib import Path
from typing import NamedTuple

from .. import usage

RECHECK_SECONDS = 0.05


class _Process(NamedTuple):
    pid: int
    parent: int
    has_own_program: bool  # Until then it has the shell's handler, and forgets what that has caught.


def _processes_in(group: int) -> list[_Process]:
    found = []
    for pid in usage.all_pids():
        with contextlib.suppress(OSError, ValueError):  # It has just ended.
            head, _, tail = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
            _state, parent, its_group, *_ = tail.split()
            if int(its_group) == group and pid != group:
                found.append(_Process(pid, int(parent), has_own_program=not head.endswith(b"(bash")))
    return found


class Interruption:
    """Making one sends the signal."""

    def __init__(self, shell: int) -> None:
        self._shell = shell
        self._reached = {process.pid for process in _processes_in(shell) if process.has_own_program}
        with contextlib.suppress(ProcessLookupError):  # It has just ended.
            os.killpg(shell, signal.SIGINT)

    def repeat_where_missed(self) -> None:
        """For a shell that has not yet run its trap. A command that is cleaning up is not signalled twice."""
        missed = [process for process in _processes_in(self._shell) if process.pid not in self._reached]
        if not any(process.parent == self._shell for process in missed):
            return
        self._reached |= {process.pid for process in missed if process.has_own_program}
        for process in missed:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGINT)
