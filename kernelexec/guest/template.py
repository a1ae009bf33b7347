"""A template: a process with a kernel and some libraries loaded, which only ever forks.

Every fork inherits its heap, so it is sent descriptors and nothing else. What a kernel needs to
know is read by the fork, from a socket of its own.
"""

import gc
import json
import os
import signal
import socket
import sys

from . import join, linux, seccomp, supervisor, wire
from .kernels.base import load_kernel


def _threads_at_fork() -> int:
    # OpenBLAS ends its threads before a fork, and starts them again when they are needed.
    child = os.fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return len(os.listdir("/proc/self/task"))


def main() -> None:
    template = json.loads(sys.argv[1])
    language = template["language"]
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    gc.disable()
    kernel = load_kernel(language)
    if template["is_warmed_up"]:
        kernel.preload(template["libraries"])
    seccomp.compile_ahead()
    threads = _threads_at_fork()
    if threads != 1:
        sys.exit(f"The {language} template has {threads} threads, so its forks could deadlock.")
    gc.freeze()  # A collection in a fork would otherwise copy every page of the heap.
    gc.enable()
    if template["is_warmed_up"]:
        linux.use_huge_pages()

    def start_kernel(_: object, control: socket.socket, descriptors: list[int]) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        stdout, stderr, pidfd, *cgroups = descriptors
        request, _ = wire.receive(control)
        join.enter(pidfd, cgroups, request)
        supervisor.supervise(control, stdout, stderr, request, kernel)

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    wire.send(channel, {})
    wire.serve_in_forks(channel, start_kernel)
