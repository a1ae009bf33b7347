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


def _processes_in(shell: int) -> list[_Process]:
    """Those of its group, but for itself."""
    found = []
    for pid in usage.all_pids():
        with contextlib.suppress(OSError, ValueError):  # It has just ended.
            _state, parent, group, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if int(group) == shell and pid != shell:
                found.append(_Process(pid, int(parent), _command_of(pid) != _command_of(shell)))
    return found


def _command_of(pid: int) -> bytes:
    return Path(f"/proc/{pid}/cmdline").read_bytes()


class Interruption:
    """Making one sends the signal."""

    def __init__(self, shell: int) -> None:
        self._shell = shell
        self._signalled = set(_processes_in(shell))  # As they were then.
        with contextlib.suppress(ProcessLookupError):  # It has just ended.
            os.killpg(shell, signal.SIGINT)

    def repeat_where_missed(self) -> None:
        """For a shell that has not yet run its trap. What has had the signal may be cleaning up, and is left alone."""
        processes = _processes_in(self._shell)
        missed = [each for each in processes if each.parent == self._shell and each not in self._signalled]
        self._signalled.update(missed)
        while missed:
            process = missed.pop()
            missed += [each for each in processes if each.parent == process.pid]
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGINT)
