"""Measures the memory that the machine and the host's cgroups have, and have left."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from kernelexec.common.own_cgroup import is_v2, places_of, read
from kernelexec.common.sizes import KIB

_RECLAIMABLE = {
    True: re.compile(rb"(?m)^(?:active_file|inactive_file|slab_reclaimable) (\d+)"),
    False: re.compile(rb"(?m)^total_(?:active_file|inactive_file) (\d+)"),
}  # By whether it is v2.
_SHARED_MEMORY = re.compile(rb"(?m)^shmem (\d+)")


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


def ceiling(limits: Mapping[Path, int]) -> int:
    """The least that the machine has in all, or any of these cgroups."""
    return min([physical_memory(), *limits.values()])
