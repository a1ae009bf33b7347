"""Pid 1 of a sandbox under bubblewrap: a fork of the launcher, which builds the walls and then only sends signals.

bwrap has built what all sandboxes have in common, once. Starting it for each would cost more than the rest of a call.
"""

import os
import signal
import socket
import time
from typing import Any

from . import home, linux, seccomp, wire
from .constants import ASK_POSITION, INTERRUPT, KILL_ALL, KILL_KERNEL, REPORT_POSITION, SANDBOX_ROOT, SCRATCH

_SCRATCH_FOLDERS = ("work", "tmp", "shm", "home", "home/user")
_KILL_ROUNDS, _KILL_PAUSE_SECONDS = 2000, 0.001
_FIRST_KERNELS_PID = 2
_SIGNALS = {
    INTERRUPT: (-_FIRST_KERNELS_PID, signal.SIGINT),
    ASK_POSITION: (_FIRST_KERNELS_PID, REPORT_POSITION),
    KILL_KERNEL: (_FIRST_KERNELS_PID, signal.SIGKILL),
}


def prepare() -> None:
    """In the launcher. A mount of bwrap's is locked in place, and cannot become a root. A copy of it can."""
    linux.bind(SANDBOX_ROOT, SANDBOX_ROOT)


def run(request: dict[str, Any], lifeline: socket.socket) -> None:
    """The sandbox ends when this returns, which is when the host hangs up."""
    os.setsid()
    for standard in (0, 1, 2):
        os.dup2(lifeline.fileno(), standard)
    # Among mounts that outlast the sandbox.
    above_workdir = [os.open("/var", os.O_RDONLY | os.O_DIRECTORY)] if request["has_workdir"] else []
    linux.unshare(linux.ALL_NAMESPACES & ~(linux.NEW_USER | linux.NEW_PID))
    linux.bring_loopback_up()
    folders = _mount_own_folders(request)
    own_process = _enter_root()
    status = os.open("status", os.O_RDONLY, dir_fd=own_process)
    _give_up_privileges(own_process, has_cgroup=request["has_cgroup"])
    for_host = [linux.pidfd_open(1), status, *folders, *above_workdir]
    wire.send(lifeline, {}, for_host)
    for descriptor in for_host:
        os.close(descriptor)
    _obey(lifeline)


def _mount_own_folders(request: dict[str, Any]) -> list[int]:
    """Return the two file systems, which the host can still read once the sandbox has ended."""
    run_folder = f"{SANDBOX_ROOT}/run"
    linux.mount_tmpfs(SCRATCH, request["scratch"])
    linux.mount_tmpfs(run_folder, request["run"])
    linux.mount_terminals(f"{SANDBOX_ROOT}/dev/pts")
    linux.mount_proc(f"{SANDBOX_ROOT}/proc")
    for name in _SCRATCH_FOLDERS:
        os.mkdir(f"{SCRATCH}/{name}")
    home.create(f"{SCRATCH}/home/user")
    for target, source in request["binds"].items():
        linux.bind(source, SANDBOX_ROOT + target)
    return [os.open(folder, os.O_RDONLY | os.O_DIRECTORY) for folder in (SCRATCH, run_folder)]


def _enter_root() -> int:
    """Return this process's folder in /proc, which is covered, or a cell could write to its memory."""
    own_process = os.open(f"{SANDBOX_ROOT}/proc/1", os.O_PATH)
    linux.bind("/var/empty", f"{SANDBOX_ROOT}/proc/1")
    linux.replace_root(SANDBOX_ROOT)
    return own_process


def _give_up_privileges(own_process: int, *, has_cgroup: bool) -> None:
    """The cells' user namespace owns none of the other namespaces, and can have none beneath it."""
    linux.enter_new_user_namespace(own_process)
    linux.write_setting("/proc/sys/user/max_user_namespaces", b"0")
    linux.drop_capabilities()
    linux.load_filter(seccomp.program(has_cgroup=has_cgroup))


def _obey(lifeline: socket.socket) -> None:
    while True:
        command = lifeline.recv(1)
        if not command:
            return
        if command == KILL_ALL:
            _kill_all()
            lifeline.send(KILL_ALL)
        else:
            _signal(*_SIGNALS[command])


def _kill_all() -> None:
    """A kill takes time, so it is repeated until it finds no process."""
    for _ in range(_KILL_ROUNDS):
        if not _signal(-1, signal.SIGKILL):
            return
        time.sleep(_KILL_PAUSE_SECONDS)


def _signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return False
    return True
