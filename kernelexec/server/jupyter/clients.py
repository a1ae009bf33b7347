"""The WebSockets that are connected to one kernel."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from dataclasses import dataclass, field

from starlette.websockets import WebSocket, WebSocketDisconnect

from kernelexec.common.json_cost import cost_of
from kernelexec.common.sizes import MIB
from kernelexec.server.jupyter import frames
from kernelexec.server.jupyter.frames import Message

_MOST_MISSED_BYTES = 16 * MIB


@dataclass(eq=False)
class Client:
    socket: WebSocket
    session_id: str  # The same, if it connects again.
    is_v1: bool
    sending: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def send(self, *messages: Message) -> None:
        """A client that has gone is noticed by its reader."""
        async with self.sending:
            with contextlib.suppress(WebSocketDisconnect, RuntimeError):
                for message in messages:
                    frame = frames.encode(message, is_v1=self.is_v1)
                    await (self.socket.send_text(frame) if isinstance(frame, str) else self.socket.send_bytes(frame))


class Clients:
    """While there is none, the latest messages are kept for the last one, as stock Jupyter keeps them."""

    def __init__(self) -> None:
        self._connected: list[Client] = []
        self._last_session_id = ""
        self._missed: deque[tuple[Message, int]] = deque()
        self._missed_bytes = 0

    def __len__(self) -> int:
        return len(self._connected)

    async def add(self, client: Client) -> None:
        missed = [message for message, _ in self._missed] if client.session_id == self._last_session_id else []
        self._missed.clear()
        self._missed_bytes = 0
        self._connected.append(client)
        await client.send(*missed)

    def remove(self, client: Client) -> None:
        self._connected.remove(client)
        self._last_session_id = client.session_id

    async def send(self, message: Message, session_id: str | None = None) -> None:
        """To one, or to all. A slow one holds the cell back."""
        if not self._connected:
            self._keep(message)
        for client in list(self._connected):
            if session_id in (None, client.session_id):
                await client.send(message)

    def _keep(self, message: Message) -> None:
        self._missed.append((message, cost_of(message)))
        self._missed_bytes += self._missed[-1][1]
        while self._missed_bytes > _MOST_MISSED_BYTES:
            self._missed_bytes -= self._missed.popleft()[1]

    async def close(self) -> None:
        for client in list(self._connected):
            with contextlib.suppress(WebSocketDisconnect, RuntimeError):
                await client.socket.close()
