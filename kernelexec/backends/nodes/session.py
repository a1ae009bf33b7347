"""The caller's side of a session on a node. A snapshot goes to and fro in pieces, so no folder need be shared."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from kernelexec.backends.nodes.member import Member
from kernelexec.backends.protocol import BackendSession, SandboxRequest, Upload, Uploads
from kernelexec.common.sizes import MIB
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.errors import ClosedError, KernelExecError
from kernelexec.execution.source import Source
from kernelexec.execution.toolbox import Toolbox
from kernelexec.result import Listener, Result
from kernelexec.snapshots.file import HEADER_SIZE, Writer, failing_as
from kernelexec.snapshots.manifest import Manifest

_log = logging.getLogger(__name__)
_PIECE_SIZE = 8 * MIB


async def loaded(files: Uploads) -> Uploads:
    """A path means nothing on another machine."""
    if not any(isinstance(upload.source, Path) for upload in files.values()):
        return files
    return await in_thread(lambda: {name: Upload(file.read(), file.executable) for name, file in files.items()})


class NodeSession(BackendSession):
    def __init__(self, member: Member, toolbox: Toolbox | None) -> None:
        self._toolbox = toolbox  # Its tools answer the node for as long as it is kept.
        self._member = member
        self._id = secrets.token_hex(16)
        self._cell_order = asyncio.Lock()
        self._has_gone = False
        member.open_sessions += 1

    @property
    def is_alive(self) -> bool:
        return not (self._has_gone or self._member.has_left)

    async def _forward(self, method: str, **arguments: Any) -> Any:
        try:
            return await self._member.invoke(self._id, method, **arguments)
        except ClosedError:
            self._has_gone = True
            raise

    async def open(self, request: SandboxRequest) -> NodeSession:
        try:
            await self._forward("open", request=request)
        except BaseException:
            await self.close()
            raise
        return self

    async def resume(self, request: SandboxRequest, snapshot: BinaryIO, manifest: Manifest) -> NodeSession:
        try:
            snapshot.seek(0)
            for _ in range(0, manifest.end_of_parts, _PIECE_SIZE):
                with failing_as("read the snapshot"):
                    piece = await in_thread(snapshot.read, _PIECE_SIZE)
                await self._forward("put_piece", piece=piece)
            self.lost = await self._forward("resume", request=request, manifest=manifest)
        except BaseException:
            await self.close()
            raise
        return self

    async def run(self, source: Source, changes: Mapping[str, Any], listener: Listener | None) -> Result:
        async with self._cell_order:
            result: Result = await self._forward("run", source=source, changes=changes, listener=listener)
        return result

    async def upload(self, files: Uploads) -> None:
        await self._forward("upload", files=await loaded(files))

    async def save(self, writer: Writer) -> Manifest:
        async with self._cell_order:
            try:
                manifest: Manifest = await self._forward("save", limit=writer.limit)
                for offset in range(HEADER_SIZE, manifest.end_of_parts, _PIECE_SIZE):
                    await in_thread(writer.write, await self._forward("get_piece", offset=offset, size=_PIECE_SIZE))
            finally:
                with ignoring(KernelExecError, _log, "removing a snapshot from its node"):
                    await self._forward("drop_pieces")
        return manifest

    async def fork(self, count: int) -> Sequence[NodeSession]:
        """On the same node, where they can share memory."""
        async with self._cell_order:
            made = await self._forward("fork", count=count)
        branches = [NodeSession(self._member, self._toolbox) for _ in made]
        for branch, (session_id, lost) in zip(branches, made, strict=True):
            branch._id = session_id
            branch.lost = lost
        return branches

    async def close(self, *, is_saved: bool = False) -> None:
        self._member.open_sessions -= 1
        with ignoring(ClosedError, _log, "closing a session"):
            await self._forward("close", is_saved=is_saved)
