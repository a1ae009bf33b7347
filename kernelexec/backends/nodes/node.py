"""What runs in a node's own process: its backend, with ids in place of its objects."""

from __future__ import annotations

import asyncio
import os
import secrets
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from kernelexec.backends.nodes.tool_relay import News, RelayedToolbox, ToolMailbox
from kernelexec.backends.output_queue import OutputQueue
from kernelexec.backends.protocol import BackendSession, SandboxRequest, SessionBackend
from kernelexec.common.threads import in_thread
from kernelexec.errors import ClosedError, KernelExecError
from kernelexec.result import Chunk, Lost
from kernelexec.snapshots.file import Writer, failing_as
from kernelexec.snapshots.manifest import Manifest

_POLL_SECONDS = 5
_UNREAD_STREAM_SECONDS = 600


@dataclass
class _Stream:
    output: OutputQueue = field(default_factory=OutputQueue)
    news: asyncio.Event = field(default_factory=asyncio.Event)
    has_ended: bool = False
    expiry: asyncio.TimerHandle | None = None  # In case its reader has died.

    def __post_init__(self) -> None:
        self.output.wake = self.news.set


class Node:
    def __init__(self, backend: SessionBackend) -> None:
        self._backend = backend
        self._tool_calls = ToolMailbox()
        self._sessions: dict[str, BackendSession] = {}
        # Those on their way to or from the caller, by the session's id.
        self._snapshots: defaultdict[str, BinaryIO] = defaultdict(tempfile.TemporaryFile)
        names = ("open", "resume", "save", "fork", "close", "put_piece", "get_piece", "drop_pieces")
        self._own_session_methods = {name: getattr(self, f"_{name}") for name in names}
        self._streams: defaultdict[str, _Stream] = defaultdict(_Stream)

    async def invoke(
        self, session_id: str | None, method: str, arguments: dict[str, Any], stream_id: str | None
    ) -> Any:
        """Call a method of the backend or of a session. Our errors are returned, or Ray would wrap them."""
        if stream_id:
            arguments["listener"] = self._streams[stream_id].output
        toolbox = arguments["request"].toolbox if "request" in arguments else None
        if isinstance(toolbox, RelayedToolbox):
            toolbox.mailbox = self._tool_calls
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
        own_method = self._own_session_methods.get(method)
        if own_method:
            with failing_as("keep the snapshot in a Ray node's temporary folder"):
                return await own_method(session_id, **arguments)
        return await getattr(self._session(session_id), method)(**arguments)

    def _session(self, session_id: str) -> BackendSession:
        if session_id not in self._sessions:
            raise ClosedError("The session is closed, or was lost when its node restarted.")
        return self._sessions[session_id]

    async def _open(self, session_id: str, request: SandboxRequest) -> None:
        self._sessions[session_id] = await self._backend.open(request)

    async def _put_piece(self, session_id: str, piece: bytes) -> None:
        await in_thread(self._snapshots[session_id].write, piece)

    async def _get_piece(self, session_id: str, offset: int, size: int) -> bytes:
        self._session(session_id)  # If the actor has restarted, the snapshot has gone too.
        return await in_thread(os.pread, self._snapshots[session_id].fileno(), size, offset)

    async def _drop_pieces(self, session_id: str) -> None:
        if session_id in self._snapshots:
            self._snapshots.pop(session_id).close()

    async def _resume(self, session_id: str, request: SandboxRequest, manifest: Manifest) -> Sequence[Lost]:
        with self._snapshots.pop(session_id) as snapshot:
            self._sessions[session_id] = await self._backend.resume(request, snapshot, manifest)
        return self._sessions[session_id].lost

    async def _save(self, session_id: str, limit: int) -> Manifest:
        snapshot = self._snapshots[session_id]
        manifest = await self._session(session_id).save(Writer(snapshot, limit, has_checksum=False))
        snapshot.flush()
        return manifest

    async def _fork(self, session_id: str, count: int) -> list[tuple[str, Sequence[Lost]]]:
        branches = {secrets.token_hex(16): branch for branch in await self._session(session_id).fork(count)}
        self._sessions |= branches
        return [(branch_id, branch.lost) for branch_id, branch in branches.items()]

    async def _close(self, session_id: str, is_saved: bool) -> None:
        await self._drop_pieces(session_id)
        if session_id in self._sessions:
            await self._sessions.pop(session_id).close(is_saved=is_saved)

    def _end_stream(self, stream_id: str) -> None:
        stream = self._streams.get(stream_id)
        if stream:
            stream.has_ended = True
            stream.news.set()
            loop = asyncio.get_running_loop()
            stream.expiry = loop.call_later(_UNREAD_STREAM_SECONDS, self._streams.pop, stream_id, None)

    async def drop_stream(self, stream_id: str) -> None:
        stream = self._streams.pop(stream_id, None)
        if stream and stream.expiry:
            stream.expiry.cancel()

    async def pull(self, stream_id: str) -> tuple[list[Chunk], bool]:
        """The output so far, and whether that is all. The reader's pace is the cell's."""
        stream = self._streams[stream_id]
        try:
            await asyncio.wait_for(stream.news.wait(), _POLL_SECONDS)
        except TimeoutError:
            return [], False
        stream.news.clear()
        if stream.has_ended:
            await self.drop_stream(stream_id)
        return stream.output.take(), stream.has_ended

    async def fetch_tool_calls(self) -> News:
        return await self._tool_calls.fetch()

    async def answer_tool_call(self, number: int, answer: bytes | str) -> None:
        self._tool_calls.deliver(number, answer)

    async def pool_size(self) -> int | KernelExecError | None:
        """Returns once the node can run a cell."""
        try:
            await self._backend.warm("", SandboxRequest())
        except KernelExecError as error:
            return error
        offer = await self._backend.offer(SandboxRequest())
        return offer.settings.concurrency
