"""The host's ends of sockets and pipes that lead into sandboxes."""

from __future__ import annotations

import io
import logging
import os
import select
import socket
import weakref
from typing import TypeVar

from kernelexec.common.telemetry import error_name

_log = logging.getLogger(__name__)
_NO_SIGNAL = 0x4000  # Linux's. The caller of a cluster imports this on any system.
_End = TypeVar("_End", socket.socket, io.FileIO)
_ends: weakref.WeakSet[socket.socket | io.FileIO] = weakref.WeakSet()


def _close_in_fork() -> None:
    # A sandbox ends when the host's end closes, which a copy in a forked child would put off.
    for end in list(_ends):
        end.close()


os.register_at_fork(after_in_child=_close_in_fork)


def own(end: _End) -> _End:
    """Have `end` closed in any fork of the host, and keep a socket from blocking."""
    _ends.add(end)
    if isinstance(end, socket.socket):
        end.setblocking(False)
    return end


def socket_pair(kind: int = socket.SOCK_SEQPACKET) -> tuple[socket.socket, socket.socket]:
    """The host's end and the guest's."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, kind)
    _ends.add(theirs)
    return own(ours), theirs


def stream_socket(descriptor: int) -> socket.socket:
    return own(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor))


def file_of(descriptor: int) -> io.FileIO:
    return own(io.FileIO(descriptor))


def pinned(descriptor: int) -> io.FileIO:
    """Own a descriptor of a kind that Python has no file object for, such as a folder's."""
    holder = own(io.FileIO(os.devnull))
    os.dup2(descriptor, holder.fileno(), inheritable=False)
    os.close(descriptor)
    return holder


def has_hung_up(channel: socket.socket) -> bool:
    if channel.fileno() < 0:
        return True
    poller = select.poll()
    poller.register(channel, select.POLLRDHUP)
    return bool(poller.poll(0))


def try_send(channel: socket.socket, data: bytes) -> bytes:
    """Return what there was no room for. A peer that has gone is noticed by reading."""
    try:
        sent = channel.send(data, _NO_SIGNAL)
    except BlockingIOError:
        return data
    except OSError as error:
        _log.debug("A sandbox could not be written to: %s", error_name(error))
        return b""
    return data[sent:]


def root_of(pidfd: int) -> str:
    """The path by which the host sees a process's root folder."""
    with open(f"/proc/self/fdinfo/{pidfd}", "rb") as info:
        pid = next(line.split()[1] for line in info if line.startswith(b"Pid:"))
    return f"/proc/{pid.decode()}/root"
