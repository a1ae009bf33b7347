"""Pid 1 of the outer sandbox. It starts templates and makes sandboxes, until the host goes."""

import json
import os
import signal
import socket
from typing import Any

from . import home, linux, seccomp, wire

_SCRATCH = "/var/scratch"
_INFO, _FILTER = 20, 21  # The descriptors that bwrap is given.


def _start_template(request: dict[str, Any], reply: socket.socket) -> None:
    os.dup2(reply.fileno(), 0)
    os.execve(request["command"][0], request["command"], request["env"])


def _make_sandbox(request: dict[str, Any], reply: socket.socket, lifeline: int) -> None:
    above_workdir = os.open("/var", os.O_RDONLY | os.O_DIRECTORY)  # Among mounts that outlast the sandbox.
    linux.own_mounts()  # bwrap's own tmpfs has no limit on inodes, and cannot be shared between folders.
    linux.mount_tmpfs(_SCRATCH, request["scratch"])
    for name in ("work", "tmp", "shm", "run"):
        os.mkdir(f"{_SCRATCH}/{name}")
    linux.mount_tmpfs(f"{_SCRATCH}/run", request["run"])
    home.create(f"{_SCRATCH}/home/user")
    info, info_end = os.pipe()
    moves = {0: lifeline, 1: lifeline, 2: lifeline, _INFO: info_end}
    moves[_FILTER] = linux.memory_file(seccomp.program(has_cgroup=request["has_cgroup"]))
    command = ["/usr/bin/bwrap", "--info-fd", str(_INFO), "--seccomp", str(_FILTER), *request["arguments"]]
    actions = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in moves.items()]
    os.posix_spawn(command[0], command, {}, file_actions=actions)
    os.close(info_end)
    with open(info, "rb") as file:
        report = file.read()
    # With no report bwrap has failed, and the host reads why on the lifeline.
    pidfd = [linux.pidfd_open(json.loads(report)["child-pid"])] if report else []
    wire.send(reply, {}, [os.open(_SCRATCH, os.O_RDONLY | os.O_DIRECTORY), above_workdir, *pidfd])


def _listen(request: dict[str, Any], reply: socket.socket, pidfd: int) -> None:
    linux.setns(pidfd, linux.NEW_USER | linux.NEW_NET)
    with wire.listen_on_loopback(request["port"]) as listener:
        wire.send(reply, {}, [listener.fileno()])


def _handle(request: dict[str, Any], reply: socket.socket, descriptors: list[int]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    actions: dict[str, Any] = {"template": _start_template, "sandbox": _make_sandbox, "listen": _listen}
    actions[request["do"]](request, reply, *descriptors)


def main() -> None:
    control = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Reaps every orphan.
    # Whatever the host ignored or blocked would otherwise be so in every cell.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    os.umask(0o022)
    home.create("/home/user")
    seccomp.compile_ahead()
    wire.send(control, {})
    wire.serve_in_forks(control, _handle)
