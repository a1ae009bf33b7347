"""Serves a port on a sandbox's loopback from the host."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kernelexec.common.telemetry import error_name, ignoring
from kernelexec.sandbox.protocol import Sandbox

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Port:
    number: int
    most_connections: int  # Further clients wait in the sandbox's own backlog.
    longest_line: int


async def serve_port(sandbox: Sandbox, port: Port, handle: Handler) -> None:
    """Runs until it is cancelled, or the sandbox has gone."""
    room = asyncio.Semaphore(port.most_connections)

    async def serve_client(connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection, limit=port.longest_line)
        try:
            await handle(reader, writer)
            writer.close()
            await writer.wait_closed()
        except OSError as error:
            _log.debug("A connection to port %d ended with %s", port.number, error_name(error))
            with ignoring(OSError, _log, "resetting a connection"):
                await sandbox.break_off(connection)
        finally:
            writer.transport.abort()
            room.release()

    async with asyncio.TaskGroup() as clients:
        with ignoring(OSError, _log, "waiting for a connection from a sandbox, which has gone"):
            while True:
                await room.acquire()
                clients.create_task(serve_client(await sandbox.accept(port.number)))
