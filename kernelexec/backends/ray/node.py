"""The actor on each node: the local backend, with ids in place of its objects."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from kernelexec.backends.local.backend import LocalBackend
from kernelexec.backends.output_queue import OutputQueue
from kernelexec.backends.protocol import BackendSession, SandboxRequest
from kernelexec.config import load_settings
from kernelexec.errors import ClosedError, KernelExecError
from kernelexec.result import Chunk

_POLL_SECONDS = 5
_UNREAD_STREAM_SECONDS = 600


@dataclass
class _Stream:
    output: OutputQueue = field(default_factory=OutputQueue)
    news: asyncio.Event = field(default_factory=asyncio.Event)
    has_ended: bool = False

    def __post_init__(self) -> None:
        self.output.wake = self.news.set


class NodeActor:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._backend = LocalBackend(load_settings(**settings))
        self._sessions: dict[str, BackendSession] = {}
        self._streams: defaultdict[str, _Stream] = defaultdict(_Stream)

    async def invoke(
        self, session_id: str | None, method: str, arguments: dict[str, Any], stream_id: str | None
    ) -> Any:
        """Call a method of the backend or of a session. Our errors are returned, or Ray would wrap them."""
        if stream_id:
            arguments["listener"] = self._streams[stream_id].output
        try:
            if session_id:
                return await self._invoke_session(session_id, method, arguments)
            return await getattr(self._backend, method)(**arguments)
        except KernelExecError as error:
            return error
        finally:
            if stream_id:
                self._end_stream(stream_id)

    async def _invoke_session(self, session_id: str, method: str, arguments: dict[str, Any]) -> Any:
        if method == "open":
            self._sessions[session_id] = await self._backend.open(**arguments)
            return None
        if session_id not in self._sessions:
            raise ClosedError("The session is closed, or was lost when its node restarted. Open a new one.")
        session = self._sessions.pop(session_id) if method == "close" else self._sessions[session_id]
        return await getattr(session, method)(**arguments)

    def _end_stream(self, stream_id: str) -> None:
        stream = self._streams[stream_id]
        stream.has_ended = True
        stream.news.set()
        asyncio.get_running_loop().call_later(_UNREAD_STREAM_SECONDS, self._streams.pop, stream_id, None)

    async def pull(self, stream_id: str) -> tuple[list[Chunk], bool]:
        """The output so far, and whether that is all. The reader's pace is the cell's."""
        stream = self._streams[stream_id]
        try:
            await asyncio.wait_for(stream.news.wait(), _POLL_SECONDS)
        except TimeoutError:
            return [], False
        stream.news.clear()
        if stream.has_ended:
            del self._streams[stream_id]
        return stream.output.take(), stream.has_ended

    async def pool_size(self) -> int | KernelExecError | None:
        """Returns once the node can run a cell."""
        try:
            await self._backend.warm("", SandboxRequest())
        except KernelExecError as error:
            return error
        offer = await self._backend.offer(SandboxRequest())
        return offer.settings.concurrency
