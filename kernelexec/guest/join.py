"""How a template's fork enters a sandbox, and what it gives up on the way."""

import os
import resource
from typing import Any

from . import linux, seccomp


def enter(pidfd: int, cgroups: list[int], request: dict[str, Any]) -> None:
    """Join every namespace of the sandbox. Of a supervisor, only the children are in its pid namespace.

    So all of this is over before a hostile process in the sandbox has anything to look at.
    """
    for cgroup in cgroups:
        os.write(cgroup, b"0")
        os.close(cgroup)
    be_first_oom_victim()
    linux.setns(pidfd, linux.ALL_NAMESPACES)
    os.close(pidfd)
    linux.drop_capabilities()
    if request["affinity"]:
        os.sched_setaffinity(0, request["affinity"])
    if request["has_workdir"]:  # First, as the other filter may refuse what compiling this one needs.
        linux.load_filter(seccomp.workdir_program())
    linux.load_filter(seccomp.program(has_cgroup=bool(cgroups)))


def be_first_oom_victim() -> None:
    """If memory runs out, cells go before pid 1, and before the host's own programs."""
    linux.write_setting("/proc/self/oom_score_adj", b"1000")


def limit_kernel(request: dict[str, Any]) -> None:
    _limit(resource.RLIMIT_NOFILE, request["open_files"])
    _limit(resource.RLIMIT_CORE, 0)
    if request["count_processes"]:
        _limit(resource.RLIMIT_NPROC, request["processes"])


def _limit(kind: int, wanted: int) -> None:
    _, ceiling = resource.getrlimit(kind)
    value = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
    resource.setrlimit(kind, (value, value))
