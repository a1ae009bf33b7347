"""The host's ends of sockets and pipes that lead into sandboxes."""

from __future__ import annotations

import asyncio
import io
import json
import os
import select
import socket
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

from kernelexec.errors import SandboxError

_FULL_SOCKET_SECONDS = 0.002
_LONGEST_ANSWER, _MOST_DESCRIPTORS = 1 << 16, 4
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


def has_data(channel: socket.socket) -> bool:
    try:
        return bool(channel.recv(1, socket.MSG_PEEK))
    except OSError:  # None has come, or it is closed.
        return False


async def readable(end: socket.socket | io.FileIO) -> None:
    loop = asyncio.get_running_loop()
    descriptor = end.fileno()
    ready = asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


async def send(channel: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    data = json.dumps(message, ensure_ascii=False).encode() + b"\n"
    while True:
        try:
            socket.send_fds(channel, [data], descriptors)
            return
        except BlockingIOError:
            await asyncio.sleep(_FULL_SOCKET_SECONDS)


async def receive(channel: socket.socket) -> list[int]:
    """The descriptors that answer a request. No user code has had a hand in this answer."""
    await readable(channel)
    data, descriptors, _, _ = socket.recv_fds(channel, _LONGEST_ANSWER, _MOST_DESCRIPTORS)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if not data:
        raise ConnectionResetError("the sandbox closed its connection")
    reason = json.loads(data).get("error")
    if reason:
        raise SandboxError(f"Cannot create a sandbox: {reason}")
    return descriptors
