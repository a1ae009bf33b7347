"""Where systemd lets the host make cgroups of its own."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import shutil
import subprocess
from pathlib import Path

from kernelexec.common.host_memory import enclosing_limits
from kernelexec.common.own_cgroup import is_v2, places_in, places_of
from kernelexec.common.telemetry import ignoring

_log = logging.getLogger(__name__)
_SYSTEMD_SECONDS = 20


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
        scope = places_in(done.stdout)["memory"]
        if all(scope.is_relative_to(folder) for folder in enclosing_limits()):
            return command
        _log.info("No scope is used, as it would leave this unit's limit on memory. Give the unit Delegate=yes")
    return ()
