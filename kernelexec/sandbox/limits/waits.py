"""How long a sandbox's threads have waited for a CPU, by the scheduler's own count."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelexec.common import own_cgroup


def waits_in_proc(proc: str) -> dict[str, float]:
    """`proc` is the sandbox's own /proc."""
    return _waits(_thread_folders(proc, _names_in(proc)))


def waits_in_cgroup(cgroup: Path) -> dict[str, float]:
    pids: list[str] = []
    with contextlib.suppress(OSError):  # The sandbox has gone.
        pids = (cgroup / "cgroup.procs").read_text().split()
    return _waits(_thread_folders("/proc", pids))


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:  # Its process has ended.
        return []


def _thread_folders(proc: str, names: Iterable[str]) -> Iterator[str]:
    for pid in filter(str.isdigit, names):
        yield from (f"{proc}/{pid}/task/{thread}" for thread in _names_in(f"{proc}/{pid}/task"))


def _waits(thread_folders: Iterable[str]) -> dict[str, float]:
    waits = {}
    for folder in thread_folders:
        with contextlib.suppress(OSError, IndexError):  # The thread has ended.
            waits[folder] = int(own_cgroup.read(f"{folder}/schedstat").split()[1]) / 1e9
    return waits
