"""The asking side of a `Channel`, as an interpreter has to a worker, and a front to its server."""

from __future__ import annotations

import socket
from typing import Any

from kernelexec.backends.nodes.asking import Asker, LinkError
from kernelexec.backends.nodes.channel import Channel


class ChannelLink:
    def __init__(self, connection: socket.socket) -> None:
        self.channel = Channel(connection, self._hear)
        self._asker = Asker(self.channel.send)

    @property
    def is_alive(self) -> bool:
        return not self._asker.has_ended

    async def ask(self, method: str, *arguments: Any) -> Any:
        return await self._asker.ask(method, *arguments)

    def may_recover(self, error: LinkError) -> bool:
        return False  # A channel is never opened again.

    def _hear(self, message: Any) -> None:
        match message:
            case None:
                self.kill()
            case ("answer", number, value):
                self._asker.hear(number, value)
            case _:
                self._hear_news(message)

    def _hear_news(self, message: Any) -> None:
        """What the other process says without being asked."""
        raise NotImplementedError

    def kill(self) -> None:
        """Also called when the other process hangs up."""
        self.channel.close()
        self._asker.end("it ended")
