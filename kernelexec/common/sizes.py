"""Amounts of memory and CPU."""

import os

KIB = 2**10
MIB = 2**20
GIB = 2**30


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < KIB:
            return f"{size:.4g} {unit}"
        size /= KIB
    return f"{size:.4g} GiB"


def machine_cpus() -> int:
    """The CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_cpus() -> int:
    """Of a sandbox."""
    return min(4, machine_cpus())


def bytes_in_use(disk: os.statvfs_result) -> int:
    return (disk.f_blocks - disk.f_bfree) * disk.f_frsize
