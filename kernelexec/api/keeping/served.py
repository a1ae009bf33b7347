"""Sessions that a server keeps. They outlive this client, and other clients may use them too."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Any, BinaryIO

from kernelexec.api.history import History
from kernelexec.api.inputs import while_describing
from kernelexec.api.keeping.base import Keeper, Policy, RecordedSession, SessionInfo
from kernelexec.backends.http.backend import HttpBackend
from kernelexec.backends.http.session import HttpSession
from kernelexec.backends.protocol import BackendSession, Offer, SandboxRequest
from kernelexec.common.telemetry import error_name, ignoring
from kernelexec.common.threads import in_thread
from kernelexec.errors import CapacityError, ClosedError, KernelExecError
from kernelexec.export.entries import Entry, Note
from kernelexec.result import Lost
from kernelexec.snapshots import file as snapshot_file
from kernelexec.snapshots import history

_log = logging.getLogger(__name__)


class ServedKeeper(Keeper):
    backend: HttpBackend

    def share(self, own_settings: dict[str, Any], policy: Policy) -> Keeper:
        """For a server that only passes its requests on to this one, whose own limits then hold."""
        return self

    async def open(self, request: SandboxRequest) -> RecordedSession:
        return await self._with_files(await self.backend.open(request), request, has_history=True)

    async def resume(self, snapshot: BinaryIO, request: SandboxRequest) -> RecordedSession:
        return await self._with_files(await self.backend.resume(snapshot, request), request, has_history=False)

    async def _with_files(self, remote: HttpSession, request: SandboxRequest, *, has_history: bool) -> RecordedSession:
        session = ServedSession(self, remote, request, has_history=has_history)
        try:
            _, inputs = await while_describing(remote.upload(request.files), request.files)
        except BaseException:
            await session.close()
            raise
        session.history.add_inputs(inputs)
        return session

    async def attach(self, session_id: str, request: SandboxRequest) -> RecordedSession:
        return ServedSession(self, await self.backend.attach(session_id, request), request, has_history=False)

    async def sessions(self) -> list[SessionInfo]:
        return [SessionInfo(**entry) for entry in await self.backend.sessions()]

    async def close(self) -> None:
        await self.notes_under_way.wait()
        self.is_closed = True
        await self.backend.close()


class ServedSession(RecordedSession):
    """The server's history is the whole one. The one here is for when the server no longer has it."""

    _keeper: ServedKeeper

    def __init__(
        self, keeper: ServedKeeper, remote: HttpSession, request: SandboxRequest, *, has_history: bool
    ) -> None:
        super().__init__(keeper, remote.id, request)
        self.uploaded = dict.fromkeys(remote.uploaded) | self.uploaded
        self._remote = remote
        self._has_history = has_history
        self._is_closed = False

    @property
    def _is_reachable(self) -> bool:
        return not (self._is_closed or self._keeper.is_closed)

    @contextlib.asynccontextmanager
    async def _using(self, *, changes: bool) -> AsyncIterator[BackendSession]:
        if not self._is_reachable:
            raise ClosedError(f"The {'session' if self._is_closed else 'interpreter'} is closed.")
        yield self._remote

    async def offer(self) -> Offer:
        return self._remote.offer or await super().offer()

    async def note(self, markdown: str) -> None:
        self.history.add(Note(markdown))
        if self._is_reachable:
            with ignoring(KernelExecError, _log, "sending a note, which is tried again with the next request"):
                await self._remote.note(markdown)

    async def entries(self) -> list[Entry]:
        try:
            if self._is_reachable:
                await self._fetch_history()
        except KernelExecError as error:
            # If memory is short, the server's own is still there, and may have other clients' cells.
            if isinstance(error, CapacityError) or not self._has_history:
                raise
        if not self._has_history:
            raise ClosedError("The session's notebook is with the server, and the interpreter is closed.")
        return self.history.entries()

    async def _fetch_history(self) -> None:
        self.history = History(await in_thread(history.decode, await self._remote.history()))
        self._has_history = True

    async def lost(self) -> list[Lost]:
        if self._is_reachable:
            await self._remote.fetch_lost()
        return list(self._remote.lost)

    async def save(self, file: BinaryIO) -> list[Lost]:
        async with self._using(changes=False):
            await self._remote.download_snapshot(file)
        return (await in_thread(snapshot_file.read, file)).manifest.lost

    async def fork(self, count: int) -> Sequence[RecordedSession]:
        async with self._using(changes=False):
            branches = await self._remote.fork(count)
        return [ServedSession(self._keeper, branch, self.request, has_history=False) for branch in branches]

    async def close(self) -> None:
        if not self._is_reachable:
            return
        try:
            if not self._has_history:
                await self._keep_history()
            await self._remote.close()
        except KernelExecError as error:  # To raise would hide the error that is ending a `with` block.
            _log.warning("A session could not be closed (%s). Close it again, or it will expire", error_name(error))
        else:
            self._is_closed = True

    async def _keep_history(self) -> None:
        """The notebook can be saved after the session is closed."""
        try:
            await self._fetch_history()
        except CapacityError:  # It is still there, and would go with the session.
            raise
        except KernelExecError as error:
            _log.debug("The notebook of a session that is being closed gave %s", error_name(error))
