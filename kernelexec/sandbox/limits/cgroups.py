"""Limits on memory, processes and CPU through cgroups, always beneath the host's own."""

from __future__ import annotations

import asyncio
import functools
import itertools
import logging
import os
import re
import secrets
import shutil
import subprocess
from collections import Counter
from pathlib import Path

from kernelexec.common.sizes import machine_cpus
from kernelexec.common.telemetry import ignoring
from kernelexec.sandbox.janitor import Janitor
from kernelexec.sandbox.protocol import Limits

_CONTROLLERS = ("memory", "pids", "cpu")
_SWAP_FILES = ("memory.swap.max", "memory.memsw.limit_in_bytes")  # These are there only if swap is counted.
_MOUNT = Path("/sys/fs/cgroup")
CPU_PERIOD = 100_000  # Microseconds.
_log = logging.getLogger(__name__)
_SYSTEMD_SECONDS = 5
_REMOVAL_PAUSES = (0.002, 0.005, 0.02, 0.1, 0.5, 2, 5)  # In seconds. A cgroup is busy until its last process has gone.


def _places(pid: int | str) -> dict[str, Path]:
    """The process's cgroup for each controller."""
    places = {}
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        hierarchy, controllers, path = line.split(":", 2)
        if _is_v2() and hierarchy == "0":
            return dict.fromkeys(_CONTROLLERS, _MOUNT / path.removeprefix("/"))
        for name in set(controllers.split(",")).intersection(_CONTROLLERS):
            places[name] = _MOUNT / name / path.removeprefix("/")
    return places


@functools.cache
def _is_v2() -> bool:
    return (_MOUNT / "cgroup.controllers").exists()


@functools.cache
def scope_command() -> tuple[str, ...]:
    """Runs a command in a cgroup that systemd hands over, which is how to get one under v2."""
    program = shutil.which("systemd-run") if _is_v2() else None
    if not program:
        return ()
    manager = "--system" if os.geteuid() == 0 else "--user"
    command = (program, manager, "--scope", "--quiet", "--collect", "-pDelegate=yes")
    with ignoring(subprocess.SubprocessError, _log, "asking systemd for a scope"):
        subprocess.run([*command, "true"], capture_output=True, timeout=_SYSTEMD_SECONDS, check=True)
        return command
    return ()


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


def own_path() -> str | None:
    """Under v1, the host's own memory cgroup, as an engine would be told it."""
    place = None if _is_v2() else _places("self").get("memory")
    return f"/{place.relative_to(_MOUNT / 'memory')}" if place else None


def _write(path: str | Path, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


class Cgroup:
    """One sandbox's."""

    def __init__(self, folders: dict[str, str], limits: Limits) -> None:
        self._folders = folders
        for folder in set(folders.values()):
            os.mkdir(folder)
        for controller, name, value in limit_files(limits, _is_v2()):
            if name not in _SWAP_FILES or os.path.exists(f"{folders[controller]}/{name}"):
                _write(f"{folders[controller]}/{name}", value)

    def open_for_joining(self) -> list[int]:
        """A process joins by writing 0 to each of these, which is far quicker than being moved."""
        name = "cgroup.procs" if _is_v2() else "tasks"
        return [os.open(f"{folder}/{name}", os.O_WRONLY) for folder in set(self._folders.values())]

    def limits_hit(self) -> Counter[str]:
        memory = "memory.events" if _is_v2() else "memory.oom_control"
        counters = []
        for controller, name in (("memory", memory), ("pids", "pids.events")):
            with open(f"{self._folders[controller]}/{name}", "rb", buffering=0) as file:
                counters.append(file.read())
        return read_counters(*counters)

    async def remove(self) -> None:
        for folder in set(self._folders.values()):
            for pause in _REMOVAL_PAUSES:
                with ignoring(OSError, _log, "removing a cgroup"):
                    os.rmdir(folder)
                if not os.path.exists(folder):
                    break
                await asyncio.sleep(pause)


class CgroupTree:
    """The cgroups of one outer sandbox. Raises OSError where none can be had."""

    def __init__(self, outer_pid: int, limits: Limits) -> None:
        self.description = "cgroup v2" if _is_v2() else "cgroup v1"
        places = _places(outer_pid)
        if len(places) < len(_CONTROLLERS) or not all(os.access(path, os.W_OK) for path in places.values()):
            raise PermissionError("no cgroup is writable")
        name = f"kernelexec-{os.getpid()}-{secrets.token_hex(3)}"
        self._parents = {controller: place / name for controller, place in places.items()}
        self._numbers = itertools.count()
        self._janitor = Janitor(list(set(self._parents.values())))
        try:
            for parent in set(self._parents.values()):
                parent.mkdir()
            if _is_v2():
                self._hand_down(places["memory"], self._parents["memory"])
            self.create(limits)  # A trial, which the janitor removes.
        except OSError:
            self.remove()
            raise

    @staticmethod
    def _hand_down(place: Path, parent: Path) -> None:
        if scope_command():
            # A cgroup that gives controllers to its children may hold no process itself.
            leaf = parent / "outer"
            leaf.mkdir()
            for pid in (place / "cgroup.procs").read_text().split():
                _write(leaf / "cgroup.procs", pid)
        for folder in (place, parent):
            _write(folder / "cgroup.subtree_control", " ".join(f"+{name}" for name in _CONTROLLERS))

    def create(self, limits: Limits) -> Cgroup:
        number = next(self._numbers)
        return Cgroup({controller: f"{parent}/{number}" for controller, parent in self._parents.items()}, limits)

    def remove(self) -> None:
        self._janitor.sweep()
