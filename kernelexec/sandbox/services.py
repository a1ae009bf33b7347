"""Serves a port on a sandbox's loopback from the host."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from .runtime import Sandbox

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


async def serve(sandbox: Sandbox, port: int, handle: Handler, *, connections: int, line_limit: int) -> None:
    """Runs until it is cancelled. Clients past `connections` wait in the sandbox's own backlog."""
    room = asyncio.Semaphore(connections)

    async def serve_one(connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection, limit=line_limit)
        try:
            with contextlib.suppress(OSError):
                await handle(reader, writer)
                writer.close()
                await writer.wait_closed()
        finally:
            writer.transport.abort()
            room.release()

    async with asyncio.TaskGroup() as clients:
        with contextlib.suppress(OSError):  # The sandbox has gone.
            while await room.acquire():
                clients.create_task(serve_one(await sandbox.accept(port)))
