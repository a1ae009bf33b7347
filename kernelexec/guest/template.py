"""A template: a process with a kernel and some libraries loaded, which only ever forks.

Every fork inherits its heap, so it is sent a number and descriptors, and nothing else. What a kernel
needs to know is read by the fork, from a socket of its own.

A fork of a template is the dearest step of a call. So a sandbox's first kernel is forked straight into it, before
any user's code has run there. A later one may join hostile code, and gets a supervisor that goes ahead of it.
"""

import gc
import json
import os
import select
import socket
import sys

from . import heap, join, linux, seccomp, supervisor, wire
from .constants import SUPERVISED, TEMPLATE_IS_READY

_READ_SIZE = 4096
_MEGABYTES_OF_OBJECTS = 14  # About what any kernel comes to.


def _threads_at_fork() -> int:
    # OpenBLAS ends its threads before a fork, and starts them again when they are needed.
    child = os.fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return len(os.listdir("/proc/self/task"))


class _Forker:
    def __init__(self, channel: socket.socket, kernel: supervisor.LoadedKernel) -> None:
        self._channel = channel
        self._kernel = kernel
        self._pid_namespace = linux.PidNamespace()
        self._children_ended = linux.ChildSignals()
        self._numbers_by_pid: dict[int, bytes] = {}

    def serve(self) -> None:
        watched = [self._channel.fileno(), self._children_ended.descriptor]
        while True:
            readable, _, _ = select.select(watched, [], [])
            if self._children_ended.descriptor in readable:
                os.read(self._children_ended.descriptor, _READ_SIZE)
                self._report_exits()
                continue
            number, descriptors = wire.receive_bytes(self._channel)
            if not number:
                return
            self._fork(number, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)

    def _report_exits(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            self._report_exit(self._numbers_by_pid.pop(pid, SUPERVISED), os.waitstatus_to_exitcode(status))

    def _report_exit(self, number: bytes, exit_code: int) -> None:
        if number != SUPERVISED:
            self._channel.send(b"%b %d" % (number, exit_code))

    def _fork(self, number: bytes, descriptors: list[int]) -> None:
        answer_to, stdout, stderr, pidfd, *cgroups = descriptors
        try:
            pid = os.fork() if number == SUPERVISED else self._pid_namespace.fork_into(pidfd)
        except OSError as error:
            wire.report(answer_to, error)
            self._report_exit(number, 1)
            return
        if pid:
            self._numbers_by_pid[pid] = number
            return
        self._channel.close()
        self._pid_namespace.close()
        self._children_ended.close()
        with wire.answering(answer_to) as control:
            request, _ = wire.receive(control)
            join.enter(pidfd, cgroups, request)
            start = supervisor.supervise if number == SUPERVISED else supervisor.start_unsupervised
            start(control, stdout, stderr, request, self._kernel)


def main() -> None:
    template = json.loads(sys.argv[1])
    language = template["language"]
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    variables = dict(os.environ)
    gc.disable()
    if template["is_warmed_up"]:
        heap.reserve(_MEGABYTES_OF_OBJECTS)
    from . import trial  # Only now, as these two import most of what that room is for.
    from .kernels.base import load_kernel

    kernel = load_kernel(language)
    if template["is_warmed_up"]:
        kernel.preload(template["libraries"])
        kernel.warm_up()
    seccomp.compile_ahead()
    threads = _threads_at_fork()
    if threads != 1:
        sys.exit(f"The {language} template has {threads} threads, so its forks could deadlock.")
    os.environ.update(variables)  # R has set some of them otherwise.
    if template["is_warmed_up"]:
        heap.prepare_for_forks(trial.code_run_by_a_call(kernel))
    gc.freeze()
    gc.enable()
    forker = _Forker(channel, kernel)
    channel.send(TEMPLATE_IS_READY)
    forker.serve()
