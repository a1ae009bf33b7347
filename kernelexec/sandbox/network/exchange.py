"""Passes bytes between a cell and a host that it may reach, for as long as the cell waits for them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable

from kernelexec.common.sizes import KIB
from kernelexec.common.telemetry import ignoring
from kernelexec.sandbox.network.upstream import Streams

_log = logging.getLogger(__name__)
_READ_SIZE = 64 * KIB
# A cell that has given up looks like one that has only finished sending. That one gets this long for each piece.
_LINGER_SECONDS = 1
_STALL_SECONDS = 60  # While the far end reads nothing, it cannot be seen whether the cell has given up.


class Exchange:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._far_writer: asyncio.Future[asyncio.StreamWriter] = asyncio.get_running_loop().create_future()
        self._patience = asyncio.timeout(None)

    @property
    def has_connected(self) -> bool:
        return self._far_writer.done() and not self._far_writer.cancelled()

    async def run(self, dialling: Awaitable[Streams], greeting: bytes) -> None:
        """Raises OSError unless the far end has ended cleanly."""
        async with self._patience:
            sending = asyncio.create_task(self._send())
            try:
                far_reader, far_writer = await dialling
                self._far_writer.set_result(far_writer)
                self._writer.write(greeting)
                await self._receive(far_reader)
            finally:
                sending.cancel()
                if self.has_connected:
                    self._far_writer.result().transport.abort()

    async def _receive(self, far_reader: asyncio.StreamReader) -> None:
        data = await far_reader.read(_READ_SIZE)
        while data:
            is_lingering = self._patience.when() is not None
            self._patience.reschedule(None)
            self._writer.write(data)
            await self._writer.drain()
            if is_lingering:
                self._linger()
            data = await far_reader.read(_READ_SIZE)

    async def _send(self) -> None:
        with ignoring(OSError, _log, "passing a cell's data through the proxy"):
            data = await self._reader.read(_READ_SIZE)
            while data:
                far_writer = await asyncio.shield(self._far_writer)
                far_writer.write(data)
                await asyncio.wait_for(far_writer.drain(), _STALL_SECONDS)
                data = await self._reader.read(_READ_SIZE)
            if self.has_connected and self._far_writer.result().can_write_eof():
                self._far_writer.result().write_eof()
        self._linger()

    def _linger(self) -> None:
        if not self._patience.expired():
            self._patience.reschedule(asyncio.get_running_loop().time() + _LINGER_SECONDS)
