"""Requests to the launcher and the templates, and their answers. Both carry descriptors."""

from __future__ import annotations

import asyncio
import io
import json
import socket
from collections.abc import Sequence
from typing import Any

from kernelexec.errors import SandboxError

_FULL_SOCKET_SECONDS = 0.002
_LONGEST_ANSWER, _DESCRIPTORS_SPACE = 1 << 16, 64
_CLOSE_ON_EXEC = 0x40000000  # Linux's. The caller of a cluster imports this on any system.


async def readable(end: socket.socket | io.FileIO) -> None:
    loop = asyncio.get_running_loop()
    descriptor = end.fileno()
    ready = asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


async def send(channel: socket.socket, message: dict[str, Any] | bytes, descriptors: Sequence[int] = ()) -> None:
    data = message if isinstance(message, bytes) else json.dumps(message, ensure_ascii=False).encode()
    while True:
        try:
            socket.send_fds(channel, [data], descriptors)
            return
        except BlockingIOError:
            await asyncio.sleep(_FULL_SOCKET_SECONDS)


async def receive(channel: socket.socket) -> list[int]:
    """The descriptors that answer a request. No user code has had a hand in this answer."""
    await readable(channel)
    data, rights, _, _ = channel.recvmsg(_LONGEST_ANSWER, _DESCRIPTORS_SPACE, _CLOSE_ON_EXEC)
    descriptors = memoryview(rights[0][2]).cast("i").tolist() if rights else []
    if not data:
        raise ConnectionResetError("the sandbox closed its connection")
    reason = json.loads(data).get("error")
    if reason:
        raise SandboxError(f"Cannot create a sandbox: {reason}")
    return descriptors
