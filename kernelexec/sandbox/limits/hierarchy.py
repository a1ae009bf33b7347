"""The host's place among the cgroups: what limits it, what that leaves, and where it can make cgroups of its own."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from kernelexec.common.sizes import KIB
from kernelexec.common.telemetry import ignoring

CONTROLLERS = ("memory", "pids", "cpu")
MOUNT = Path("/sys/fs/cgroup")
# Under v2, a cgroup that gives controllers to its children may hold no process itself. They move here.
HOST_LEAF = "kernelexec-host"
_log = logging.getLogger(__name__)
_SYSTEMD_SECONDS = 20
_LONGEST_FILE = 16 * KIB
_RECLAIMABLE = {
    True: re.compile(rb"(?m)^(?:active_file|inactive_file|slab_reclaimable) (\d+)"),
    False: re.compile(rb"(?m)^total_(?:active_file|inactive_file) (\d+)"),
}  # By whether it is v2.
_SHARED_MEMORY = re.compile(rb"(?m)^shmem (\d+)")


@functools.cache
def is_v2() -> bool:
    return (MOUNT / "cgroup.controllers").exists()


def places_of(pid: int | str) -> dict[str, Path]:
    """The process's cgroup for each controller."""
    return _places_in(Path(f"/proc/{pid}/cgroup").read_text())


def _places_in(text: str) -> dict[str, Path]:
    places = {}
    for line in text.splitlines():
        hierarchy, controllers, path = line.split(":", 2)
        if is_v2() and hierarchy == "0":
            place = MOUNT / path.removeprefix("/")
            return dict.fromkeys(CONTROLLERS, place.parent if place.name == HOST_LEAF else place)
        for name in set(controllers.split(",")).intersection(CONTROLLERS):
            places[name] = MOUNT / name / path.removeprefix("/")
    return places


def own_path() -> str | None:
    """Under v1, the host's own memory cgroup, as an engine would be told it."""
    place = None if is_v2() else places_of("self").get("memory")
    return f"/{place.relative_to(MOUNT / 'memory')}" if place else None


def read(path: str | Path) -> bytes:
    """One of Linux's own short files. A file object would cost more than the reading."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _LONGEST_FILE)
    finally:
        os.close(descriptor)


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory() -> int:
    return KIB * int(re.findall(rb"MemAvailable:\s*(\d+)", read("/proc/meminfo"))[0])


def enclosing_limits() -> dict[Path, int]:
    """The cgroups above the host that hold it to less memory than the machine has."""
    limits: dict[Path, int] = {}
    place = places_of("self").get("memory") if os.path.exists("/proc/self/cgroup") else None
    for folder in (place, *place.parents) if place else ():
        for name in ("memory.max", "memory.high") if is_v2() else ("memory.limit_in_bytes",):
            with contextlib.suppress(OSError, ValueError):  # It is out of sight, or has no limit.
                limit = int(read(folder / name))
                if limit < min(limits.get(folder, limit + 1), physical_memory()):
                    limits[folder] = limit
    return limits


def memory_held(cgroup: str | Path, file_bytes: int = 0) -> int:
    """What Linux could not take back. `file_bytes` are on its tmpfs, where the host may have paid for some."""
    usage = int(read(f"{cgroup}/{'memory.current' if is_v2() else 'memory.usage_in_bytes'}"))
    statistics = read(f"{cgroup}/memory.stat")
    reclaimable = sum(map(int, _RECLAIMABLE[is_v2()].findall(statistics)))
    counted_file_bytes = sum(map(int, _SHARED_MEMORY.findall(statistics)))
    return max(0, usage - reclaimable) + max(0, file_bytes - counted_file_bytes)


def memory_left(limits: Mapping[Path, int]) -> int:
    """The least that the machine leaves, or any of these cgroups."""
    return min([available_memory(), *(limit - memory_held(cgroup) for cgroup, limit in limits.items())])


def is_delegated(place: Path) -> bool:
    """Whether systemd has handed this cgroup over, as for `Delegate=yes`."""
    for mark in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(place, mark) == b"1"
    # Before version 251 a user could not read the mark. A user's own manager owns all of its cgroups.
    user = os.geteuid()
    return user != 0 and place.exists() and place.stat().st_uid == user != place.parent.stat().st_uid


@functools.cache
def scope_command() -> tuple[str, ...]:
    """Runs a command in a cgroup that systemd hands over, which is how to get one under v2."""
    program = shutil.which("systemd-run") if is_v2() else None
    if not program or is_delegated(places_of("self")["memory"]):
        return ()
    manager = "--system" if os.geteuid() == 0 else "--user"
    command = (program, manager, "--scope", "--quiet", "--collect", "-pDelegate=yes")
    with ignoring(subprocess.SubprocessError, _log, "asking systemd for a scope"):
        trial = [*command, "cat", "/proc/self/cgroup"]
        done = subprocess.run(trial, capture_output=True, text=True, timeout=_SYSTEMD_SECONDS, check=True)
        scope = _places_in(done.stdout)["memory"]
        if all(scope.is_relative_to(folder) for folder in enclosing_limits()):
            return command
        _log.info("No scope is used, as it would leave this unit's limit on memory. Give the unit Delegate=yes")
    return ()
