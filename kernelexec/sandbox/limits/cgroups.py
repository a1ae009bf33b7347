"""Limits on memory, processes and CPU through cgroups, always beneath the host's own."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import re
import secrets
from collections import Counter
from pathlib import Path

from kernelexec.common import own_cgroup
from kernelexec.common.own_cgroup import is_v2, places_of
from kernelexec.common.sizes import machine_cpus
from kernelexec.common.telemetry import ignoring
from kernelexec.sandbox.janitor import Janitor
from kernelexec.sandbox.limits import delegation
from kernelexec.sandbox.protocol import Limits

_SWAP_FILES = ("memory.swap.max", "memory.memsw.limit_in_bytes")  # These are there only if swap is counted.
CPU_PERIOD = 100_000  # Microseconds.
_log = logging.getLogger(__name__)
_MOVING_ROUNDS = 10
_NEAR_THE_LIMIT = 0.98
_REMOVAL_PAUSES = (0.002, 0.005, 0.02, 0.1, 0.5, 2, 5)  # In seconds. A cgroup is busy until its last process has gone.


def limit_files(limits: Limits, v2: bool) -> list[tuple[str, str, str]]:
    """The controller, file and value of each limit."""
    quota = limits.cpus * CPU_PERIOD if limits.cpus < machine_cpus() else None
    files = [("pids", "pids.max", str(limits.processes))]
    if v2:
        files.append(("memory", "memory.max", str(limits.memory)))
        files.append(("memory", "memory.swap.max", "0"))
        files.append(("cpu", "cpu.max", f"{quota or 'max'} {CPU_PERIOD}"))
    else:
        files.append(("memory", "memory.limit_in_bytes", str(limits.memory)))
        files.append(("memory", "memory.memsw.limit_in_bytes", str(limits.memory)))
        if quota:
            files.append(("cpu", "cpu.cfs_quota_us", str(quota)))
    return files


def read_counters(memory: bytes, pids: bytes) -> Counter[str]:
    """From the text of a cgroup's event files."""
    found = {
        "memory": re.search(rb"\boom_kill (\d{1,18})", memory),
        "processes": re.search(rb"\bmax (\d{1,18})", pids),
    }
    return Counter({name: int(match[1]) for name, match in found.items() if match})


def _write(path: str | Path, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


class Cgroup:
    """One sandbox's."""

    def __init__(self, folders: dict[str, str], limits: Limits) -> None:
        self.limits_cpu = "cpu" in folders
        self.memory_folder = Path(folders["memory"])
        self._folders = folders
        self._memory_limit = limits.memory
        self._kills: Counter[str] = Counter()  # By their causes.
        self._times_at_limit = 0
        for folder in set(folders.values()):
            os.mkdir(folder)
        for controller, name, value in limit_files(limits, is_v2()):
            if controller in folders and (name not in _SWAP_FILES or os.path.exists(f"{folders[controller]}/{name}")):
                _write(f"{folders[controller]}/{name}", value)

    def open_for_joining(self) -> list[int]:
        """A process joins by writing 0 to each of these, which is far quicker than being moved."""
        name = "cgroup.procs" if is_v2() else "tasks"
        return [os.open(f"{folder}/{name}", os.O_WRONLY) for folder in set(self._folders.values())]

    def limits_hit(self) -> Counter[str]:
        memory = "memory.events" if is_v2() else "memory.oom_control"
        events = own_cgroup.read(f"{self._folders['memory']}/{memory}")
        counters = read_counters(events, own_cgroup.read(f"{self._folders['pids']}/pids.events"))
        # Linux also counts a kill that a limit further up has caused.
        new_kills = counters.pop("memory", 0) - self._kills.total()
        if new_kills:
            self._kills["memory" if self._has_been_at_own_limit(events) else "total_memory"] += new_kills
        return counters + self._kills

    def _has_been_at_own_limit(self, events: bytes) -> bool:
        """Since this was last asked."""
        if is_v2():
            before = self._times_at_limit
            self._times_at_limit = int(re.findall(rb"(?m)^oom (\d+)", events)[0])
            return self._times_at_limit > before
        peak_file = self.memory_folder / "memory.max_usage_in_bytes"
        peak = int(own_cgroup.read(peak_file))
        _write(peak_file, "0")
        return peak >= _NEAR_THE_LIMIT * self._memory_limit

    async def remove(self) -> None:
        for folder in set(self._folders.values()):
            for pause in _REMOVAL_PAUSES:
                with ignoring(OSError, _log, "removing a cgroup"):
                    os.rmdir(folder)
                    break
                if not os.path.exists(folder):
                    break
                await asyncio.sleep(pause)


def _usable_places(pid: int) -> dict[str, Path]:
    """Older systemd does not delegate `cpu`, and that one can be done without."""
    places = {name: place for name, place in places_of(pid).items() if os.access(place, os.W_OK)}
    if is_v2() and places:
        delegated = (places["memory"] / "cgroup.controllers").read_text().split()
        places = {name: place for name, place in places.items() if name in delegated}
    if not places.keys() >= {"memory", "pids"}:
        raise PermissionError("no cgroup is writable")
    return places


def _move_to_leaf(place: Path) -> None:
    leaf = place / own_cgroup.HOST_LEAF
    leaf.mkdir(exist_ok=True)
    for _ in range(_MOVING_ROUNDS):  # One may fork meanwhile.
        for pid in (place / "cgroup.procs").read_text().split():
            with ignoring(ProcessLookupError, _log, "moving a process to a cgroup"):
                _write(leaf / "cgroup.procs", pid)


class CgroupTree:
    """The cgroups of one outer sandbox. Raises OSError where none can be had."""

    def __init__(self, outer_pid: int, limits: Limits, total_memory: int | None) -> None:
        places = _usable_places(outer_pid)
        self.description = "cgroup v2" if is_v2() else "cgroup v1"
        if "cpu" not in places:
            self.description += ", with CPU affinity"
        name = f"kernelexec-{os.getpid()}-{secrets.token_hex(3)}"
        self._parents = {controller: place / name for controller, place in places.items()}
        self._numbers = itertools.count()
        self._janitor = Janitor(list(set(self._parents.values())))
        try:
            for parent in set(self._parents.values()):
                parent.mkdir()
            if is_v2():
                self._hand_down(places["memory"])
            if total_memory:  # Behind the budget, which would rather choose the victim itself.
                _write(
                    self._parents["memory"] / ("memory.max" if is_v2() else "memory.limit_in_bytes"), str(total_memory)
                )
            self.create(limits)  # A trial, which the janitor removes.
        except OSError:
            self.remove()
            raise

    def _hand_down(self, place: Path) -> None:
        if delegation.scope_command() or delegation.is_delegated(place):
            _move_to_leaf(place)
        for folder in (place, self._parents["memory"]):
            _write(folder / "cgroup.subtree_control", " ".join(f"+{name}" for name in self._parents))

    def create(self, limits: Limits) -> Cgroup:
        number = next(self._numbers)
        return Cgroup({controller: f"{parent}/{number}" for controller, parent in self._parents.items()}, limits)

    def remove(self) -> None:
        self._janitor.sweep()
