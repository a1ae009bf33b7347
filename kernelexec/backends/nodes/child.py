"""A process that helps this one, with a socket between them for a `Channel`."""

from __future__ import annotations

import os
import socket
import subprocess
import sys

from kernelexec.sandbox.descriptors import own, socket_pair

# It finds kernelexec where this process did.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from {} import main; main()"


def start_child(module: str, *descriptors: int) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """It runs `main` of `module`."""
    ours, theirs = socket_pair(socket.SOCK_STREAM)
    with theirs:
        passed = (theirs.fileno(), *descriptors)
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM.format(module), ",".join(map(str, passed)), *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=passed,
            start_new_session=True,  # Ctrl-C is for the parent, which then closes its children.
        )
    return process, ours


def from_parent() -> tuple[socket.socket, list[int]]:
    """In the child: its end of the socket, and the other descriptors."""
    connection, *others = map(int, sys.argv[1].split(","))
    for descriptor in (connection, *others):
        os.set_inheritable(descriptor, False)
    return own(socket.socket(fileno=connection)), others
