"""The port on a sandbox's loopback through which its kernels send a snapshot's parts."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable

from kernelexec.common.tasks import detached_task
from kernelexec.common.threads import in_thread
from kernelexec.sandbox.protocol import Sandbox

PART_PORT = 61082


class PartPort:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        # It is kept from one snapshot to the next. If it were cancelled, a container's pid 1 would still
        # hand it the next connection.
        self._accepting: asyncio.Task[socket.socket] | None = None

    async def open(self) -> None:
        if self._accepting is None:
            await self._sandbox.listen(PART_PORT)
            self._accepting = detached_task(self._sandbox.accept(PART_PORT))

    async def serve(self, take: Callable[[socket.socket], None]) -> None:
        """Give each connection to `take`, in a thread and one at a time, until this is cancelled or `take` fails."""
        while True:
            assert self._accepting
            connection = await asyncio.shield(self._accepting)
            self._accepting = detached_task(self._sandbox.accept(PART_PORT))
            with connection:
                connection.setblocking(True)
                taking = in_thread(take, connection)
                try:
                    await asyncio.shield(taking)
                finally:
                    with contextlib.suppress(OSError):  # The other end has hung up first.
                        connection.shutdown(socket.SHUT_RDWR)
                    await asyncio.gather(taking, return_exceptions=True)

    async def close(self) -> None:
        if self._accepting:
            self._accepting.cancel()
            (outcome,) = await asyncio.gather(self._accepting, return_exceptions=True)
            if isinstance(outcome, socket.socket):
                outcome.close()
