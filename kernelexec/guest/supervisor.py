"""Starts a kernel or a command. Its supervisor, if any, passes on the host's signals and reports how it ended."""

import contextlib
import gc
import json
import os
import select
import signal
import socket
import traceback
from typing import Any, NoReturn, Protocol

from . import command, join, linux, wire
from .constants import ASK_POSITION, INTERRUPT, KILL_GROUP, PACKAGES, REPORT_POSITION, TERMINATE_GROUP, WORKSPACE
from .position import read_position

_READ_SIZE = 64
_GROUP_SIGNALS = {INTERRUPT: signal.SIGINT, TERMINATE_GROUP: signal.SIGTERM, KILL_GROUP: signal.SIGKILL}


class LoadedKernel(Protocol):
    """The kernel that a template holds."""

    def is_shadowed_by(self, folder: str) -> bool: ...

    def serve(self, request: dict[str, Any]) -> NoReturn: ...


def start_unsupervised(
    control: socket.socket, stdout: int, stderr: int, request: dict[str, Any], kernel: LoadedKernel
) -> None:
    """This process becomes the kernel. The host is given what it needs to do a supervisor's work."""
    position = _nameless_file(f"/run/{request['token']}")
    unsent = _nameless_file(f"/run/{request['token']}", flags=0)
    pidfd = linux.pidfd_open(os.getpid())
    shell, iopub = _connect(control, position, unsent, pidfd)
    os.close(pidfd)
    control.close()
    become_kernel(stdout, stderr, request | {"descriptors": [shell, iopub, position, unsent]}, kernel)


def _connect(control: socket.socket, *also_for_host: int) -> tuple[int, int]:
    shell, shell_for_host = _listener_and_connection()
    iopub, iopub_for_host = _listener_and_connection()
    wire.send(control, {}, [shell_for_host, iopub_for_host, *also_for_host])
    os.close(shell_for_host)
    os.close(iopub_for_host)
    return shell, iopub


def supervise(
    control: socket.socket, stdout: int, stderr: int, request: dict[str, Any], kernel: LoadedKernel | None
) -> None:
    shell, iopub = _connect(control)
    position = _nameless_file(f"/run/{request['token']}")
    pid = os.fork()
    if pid == 0:
        control.close()
        become_kernel(stdout, stderr, request | {"descriptors": [shell, iopub, position]}, kernel)
    for descriptor in (shell, iopub, stdout, stderr):
        os.close(descriptor)
    _serve_host(control, pid, position)


def _serve_host(control: socket.socket, pid: int, position: int) -> None:
    signals = linux.wake_on_signals()
    while True:
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            wire.send(control, {"exit": os.waitstatus_to_exitcode(status)})
            return
        readable, _, _ = select.select([control.fileno(), signals], [], [])
        if signals in readable:
            os.read(signals, _READ_SIZE)
            continue
        commands = control.recv(_READ_SIZE)
        if not commands:  # The host has hung up.
            os.kill(pid, signal.SIGKILL)
            return
        if ASK_POSITION in commands:
            os.kill(pid, REPORT_POSITION)
            wire.send(control, {"position": read_position(position)})
        for letter, number in _GROUP_SIGNALS.items():
            if letter in commands:
                os.killpg(pid, number)


def _listener_and_connection() -> tuple[int, int]:
    """A listener for libzmq, with the host's connection waiting. The host never dials what a cell could replace."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{os.urandom(8).hex()}")
    listener.listen(1)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(listener.getsockname())
    return listener.detach(), connection.detach()


def _nameless_file(path: str, flags: int = os.O_APPEND) -> int:
    """Seccomp may refuse memfd, and gVisor has no O_TMPFILE."""
    descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR | flags)
    os.unlink(path)
    return descriptor


def become_kernel(stdout: int, stderr: int, request: dict[str, Any], kernel: LoadedKernel | None) -> NoReturn:
    try:
        os.setsid()  # Or a signal to the cell's own group would reach the template.
        for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
            os.dup2(source, target)
            os.close(source)
        os.chdir(WORKSPACE)
        join.limit_kernel(request)
        os.environ.update(request["env"])
        if request["is_command"]:
            command.become(*request["descriptors"][:2])
        if kernel and not request["unforked"] and not kernel.is_shadowed_by(PACKAGES):
            kernel.serve(request)
        for descriptor in request["descriptors"]:
            os.set_inheritable(descriptor, True)
        # Other processes can read a command line, so the variables are left out of it.
        os.execv(request["command"][0], [*request["command"], json.dumps(request | {"env": {}})])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def in_container(control: int, stdout: int, stderr: int) -> None:
    """In a fork of the container's pid 1, which ends here."""
    with wire.answering(control) as channel:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        gc.freeze()  # Pid 1's sockets would otherwise close their numbers again as they were freed.
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, control, stdout, stderr}:
            with contextlib.suppress(OSError):  # One was the listing's own.
                os.close(descriptor)
        linux.set_dumpable(True)
        with contextlib.suppress(PermissionError):  # gVisor kills the whole container instead.
            join.be_first_oom_victim()
        request, _ = wire.receive(channel)
        supervise(channel, stdout, stderr, request, None)
