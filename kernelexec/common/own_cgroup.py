"""Where a process lies among the cgroups, under v1 and v2."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from kernelexec.common.sizes import KIB

CONTROLLERS = ("memory", "pids", "cpu")
MOUNT = Path("/sys/fs/cgroup")
# Under v2, a cgroup that gives controllers to its children may hold no process itself. They move here.
HOST_LEAF = "kernelexec-host"
_LONGEST_FILE = 16 * KIB


@functools.cache
def is_v2() -> bool:
    return (MOUNT / "cgroup.controllers").exists()


def places_of(pid: int | str) -> dict[str, Path]:
    """The process's cgroup for each controller."""
    return places_in(Path(f"/proc/{pid}/cgroup").read_text())


def places_in(text: str) -> dict[str, Path]:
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
