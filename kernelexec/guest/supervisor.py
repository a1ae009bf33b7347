"""A kernel's parent. It passes on the host's signals, and reports how the kernel ended."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from typing import TYPE_CHECKING, Any, NoReturn

from . import join, linux, wire

if TYPE_CHECKING:
    from .kernels.base import CellKernel

# On this signal a kernel writes the running line to its position file.
REPORT_POSITION = signal.SIGRTMIN + 7
PACKAGES = "/opt/packages"


def supervise(
    control: socket.socket, stdout: int, stderr: int, request: dict[str, Any], kernel: CellKernel | None
) -> None:
    (shell, shell_end), (iopub, iopub_end) = _connected(), _connected()
    wire.send(control, {}, [shell_end, iopub_end])
    os.close(shell_end)
    os.close(iopub_end)
    position = os.open(name := f"/run/{request['token']}", os.O_CREAT | os.O_EXCL | os.O_RDWR | os.O_APPEND)
    os.unlink(name)
    pid = os.fork()
    if pid == 0:
        control.close()
        _become_kernel(stdout, stderr, request | {"descriptors": [shell, iopub, position]}, kernel)
    for descriptor in (shell, iopub, stdout, stderr):
        os.close(descriptor)
    woken = linux.wake_on_signals()
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if woken in select.select([control.fileno(), woken], [], [])[0]:
            os.read(woken, 64)
        elif not (commands := control.recv(64)):
            os.kill(pid, signal.SIGKILL)
            return
        else:
            if b"p" in commands:
                os.kill(pid, REPORT_POSITION)
                wire.send(control, {"position": _read_position(position)})
            if b"i" in commands:
                os.killpg(pid, signal.SIGINT)
    wire.send(control, {"exit": os.waitstatus_to_exitcode(ended[1])})


def _connected() -> tuple[int, int]:
    """A listener for libzmq with the host's connection waiting. The host never dials what a cell could replace."""
    listener, connection = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{os.urandom(8).hex()}")
    listener.listen(1)
    connection.connect(listener.getsockname())
    return listener.detach(), connection.detach()


def _read_position(position: int) -> str:
    text = b""
    for _ in range(22):
        time.sleep(0.005)
        earlier, text = text, os.pread(position, 1 << 14, 0)
        if text and text == earlier:
            break
    return text.decode(errors="replace")


def _become_kernel(stdout: int, stderr: int, request: dict[str, Any], kernel: CellKernel | None) -> NoReturn:
    try:
        os.setsid()  # Or a signal to the cell's own group would reach the template.
        for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
            os.dup2(source, target)
            os.close(source)
        os.chdir("/work")
        join.limit_kernel(request)
        os.environ.update(request["env"])
        if kernel and not request["unforked"] and not kernel.is_shadowed_by(PACKAGES):
            kernel.serve(request)
        for descriptor in request["descriptors"]:
            os.set_inheritable(descriptor, True)
        os.execv(request["command"][0], [*request["command"], json.dumps(request | {"env": {}})])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def in_container() -> None:
    """The supervisor as a program, given its control socket as stdin and the kernel's streams as its own."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    control, stdout, stderr = map(os.dup, (0, 1, 2))
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR | os.O_CLOEXEC), descriptor)
    with contextlib.suppress(PermissionError):  # gVisor kills the whole container instead.
        join.die_first()
    channel = socket.socket(fileno=control)
    supervise(channel, stdout, stderr, wire.receive(channel)[0], None)


def main() -> None:
    """A kernel that was not forked, as it must be when its variables or packages matter from the start."""
    from .kernels.base import load_kernel

    request = json.loads(sys.argv[1])
    for descriptor in request["descriptors"]:
        os.set_inheritable(descriptor, False)
    load_kernel(request["language"]).serve(request)
