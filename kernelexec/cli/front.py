"""Where a front of `kernelexec serve` starts. It is not a command."""

from __future__ import annotations

import socket

from kernelexec.backends.nodes.child import from_parent
from kernelexec.cli import logs
from kernelexec.server.fronts.front import Front


def main() -> None:
    connection, (listener, passage) = from_parent()
    front = Front(connection)
    logs.start(front.briefing.log_level)
    front.serve(socket.socket(fileno=listener), socket.socket(fileno=passage))
