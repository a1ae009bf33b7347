"""Tells that a process has been killed, before it has died.

A killed process keeps its sockets open until it has had a CPU and freed its memory. Only then does a pid 1 take
its namespace with it. A cell that was sent there in the meantime would fail.
"""

from __future__ import annotations

import io
import os
import re
import signal

_STATUS_BYTES = 4096
_PENDING_SIGNALS = re.compile(rb"\n(?:SigPnd|ShdPnd):\t(\w+)")


def has_been_killed(status: io.FileIO) -> bool:
    """`status` is the process's file of that name in /proc."""
    try:
        text = os.pread(status.fileno(), _STATUS_BYTES, 0)
    except ProcessLookupError:
        return True
    kill_bit = 1 << (signal.SIGKILL - 1)
    return any(int(mask, 16) & kill_bit for mask in _PENDING_SIGNALS.findall(text))
