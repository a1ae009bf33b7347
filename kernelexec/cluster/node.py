"""The actor on each node: the local backend, with ids in place of its objects."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ..config import load_settings
from ..contract import OpenSession, Setup
from ..delivery import Mailbox
from ..errors import ClosedError, KernelExecError
from ..local.backend import LocalBackend
from ..result import Chunk


@dataclass
class _Stream:
    mailbox: Mailbox = field(default_factory=Mailbox)
    news: asyncio.Event = field(default_factory=asyncio.Event)
    ended: bool = False


class Node:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._backend = LocalBackend(load_settings(**settings))
        self._sessions: dict[str, OpenSession] = {}
        self._streams: defaultdict[str, _Stream] = defaultdict(_Stream)

    async def do(
        self, session: str | None, method: str, arguments: tuple[Any, ...], stream: str | None
    ) -> Any:
        """Call a method of the backend or of a session. Our errors are returned, or Ray would wrap them."""
        try:
            if method == "open" and session:
                self._sessions[session] = await self._backend.open(*arguments)
                return None
            if session and session not in self._sessions:
                raise ClosedError(
                    "The session is closed, or was lost when its node restarted. Open a new one."
                )
            target = (
                (self._sessions.pop if method == "close" else self._sessions.get)(session)
                if session
                else self._backend
            )
            if method in ("call", "run"):
                arguments += (self._listener(stream) if stream else None,)
            return await getattr(target, method)(*arguments)
        except KernelExecError as error:
            return error
        finally:
            if stream:
                self._streams[stream].ended = True
                self._streams[stream].news.set()
                asyncio.get_running_loop().call_later(
                    600, self._streams.pop, stream, None
                )  # If nobody reads it.

    def _listener(self, name: str) -> Mailbox:
        stream = self._streams[name]
        stream.mailbox.wake = stream.news.set
        return stream.mailbox

    async def pull(self, name: str) -> tuple[list[Chunk], bool]:
        """Output so far, and whether that is all. The reader's pace is the cell's."""
        stream = self._streams[name]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stream.news.wait(), 5)
        stream.news.clear()
        if stream.ended:
            del self._streams[name]
        return stream.mailbox.take(), stream.ended

    async def ready(self) -> Any:
        """The size of the node's pool, once it can run a cell."""
        return (
            await self.do(None, "warm", ("", Setup()), None)
            or (await self._backend.offer(Setup())).settings.concurrency
        )
