"""The sandbox's other processes, while a snapshot is written."""

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterator

from ..usage import all_pids, state_of

FIRST_TO_DIE = b"1000"
_STILL_STATES = (b"T", b"t", b"Z", b"X", b"")
_STOPPING_SECONDS = 2


def _others() -> list[int]:
    return [pid for pid in all_pids() if pid not in (1, os.getpid())]


def set_oom_score(pid: int, score: bytes) -> None:
    # The process has ended, or this is gVisor, which kills the whole container instead.
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as file:
        file.write(score)


@contextlib.contextmanager
def others_spared() -> Iterator[None]:
    """If saving runs out of memory, only the fork that saves is to die."""
    for pid in (os.getpid(), *_others()):
        set_oom_score(pid, b"0")
    try:
        yield
    finally:
        for pid in (os.getpid(), *_others()):
            set_oom_score(pid, FIRST_TO_DIE)


@contextlib.contextmanager
def others_held_still() -> Iterator[None]:
    """One that was stopped before stays so."""
    stopped: set[int] = set()
    deadline = time.monotonic() + _STOPPING_SECONDS
    try:
        while time.monotonic() < deadline:
            running = [pid for pid in _others() if state_of(pid) not in _STILL_STATES]
            if not running:
                break
            stopped.update(running)
            _signal(running, signal.SIGSTOP)
            time.sleep(0.0002)
        yield
    finally:
        _signal(stopped, signal.SIGCONT)


def _signal(pids: Collection[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def running_commands(own_pids: Collection[int]) -> list[str]:
    """The command lines of the processes that cells have started."""
    commands = []
    for pid in sorted(set(_others()).difference(own_pids)):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            commands.append(file.read().replace(b"\0", b" ").decode(errors="replace").strip())
    # One that has ended has no command line. A fork of a kernel has the kernel's, which says nothing.
    return ["a fork of the kernel" if "kernelexec_guest" in command else command for command in commands if command]
