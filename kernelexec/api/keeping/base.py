"""What `AsyncInterpreter` and `AsyncSession` need of any keeper. All of it runs on the core loop."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, BinaryIO, Protocol, Self

from kernelexec.api.history import History
from kernelexec.api.inputs import while_describing
from kernelexec.api.records import complete_result
from kernelexec.backends.protocol import Backend, BackendSession, Offer, SandboxRequest, Uploads
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.telemetry import span
from kernelexec.execution.source import Source
from kernelexec.export.entries import Entry, Reset
from kernelexec.result import Listener, Lost, Result, cell_record

_ONLY_READING = ("download", "list_files", "complete", "inspect")
_LIKE_A_CELL = ("complete", "inspect", "install", "finish")


class SessionInfo(str):
    """An entry of `Interpreter.sessions`. It is the session's id, so it can be given to `attach`.

    Attributes:
        id: The id, as a plain string.
        is_parked: The session has no sandbox now.
        last_used: In seconds since the epoch.
        size: The bytes that its last snapshot takes in `state_dir`.
    """

    id: str
    is_parked: bool
    last_used: float
    size: int

    def __new__(cls, id: str, is_parked: bool = False, last_used: float = 0, size: int = 0) -> Self:
        info = super().__new__(cls, id)
        vars(info).update(id=id, is_parked=is_parked, last_used=last_used, size=size)
        return info


class Policy(Protocol):
    """A server's rules, for what does not come in a request."""

    def for_revival(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """What a parked session still gets of the settings that it was opened with."""

    def check_packages(self, packages: Sequence[str], r_packages: Sequence[str]) -> None:
        """For those that a snapshot names. Raises InputError."""


class Keeper:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.notes_under_way = BackgroundTasks()  # No caller waits for a note, so `close` does.
        self.is_closed = False

    def turn(self, session_order: asyncio.Lock | None = None) -> AbstractAsyncContextManager[None]:
        """Held while a cell runs, for a keeper that has only a share of its backend."""
        return contextlib.nullcontext()

    def share(self, own_settings: dict[str, Any], policy: Policy) -> Keeper:
        """A keeper with sessions and limits of its own, on the same backend. It is closed with this one."""
        raise NotImplementedError

    async def begin_to_stop(self) -> None:
        """Park what is idle now, as whoever has asked this process to stop may not wait for its running cells."""

    async def offer(self, request: SandboxRequest) -> Offer:
        return await self.backend.offer(request)

    async def open(self, request: SandboxRequest) -> RecordedSession:
        raise NotImplementedError

    async def resume(self, snapshot: BinaryIO, request: SandboxRequest) -> RecordedSession:
        raise NotImplementedError

    async def attach(self, session_id: str, request: SandboxRequest) -> RecordedSession:
        """`request` has only what is never stored: `env` and the tools."""
        raise NotImplementedError

    async def sessions(self) -> list[SessionInfo]:
        raise NotImplementedError

    async def close(self) -> None:
        """The backend too."""
        raise NotImplementedError


class RecordedSession:
    """An open session, with its id and the history that its notebook is made from."""

    def __init__(self, keeper: Keeper, session_id: str, request: SandboxRequest) -> None:
        self.id = session_id
        self.request = replace(request, files={})  # Let go of the files' bytes.
        self.history = History()
        self.uploaded = dict.fromkeys(request.files)  # The names of the files that it was given, in order.
        self.is_named = False  # Its id has been given out, so someone may come back for it.
        self._keeper = keeper
        self._order = asyncio.Lock()  # So that a cell that waits for this session takes no turn from others.

    def _using(self, *, changes: bool) -> AbstractAsyncContextManager[BackendSession]:
        """`changes` is whether the use can make the session differ from its last snapshot."""
        raise NotImplementedError

    async def forward(self, method: str, **arguments: Any) -> Any:
        async with self._using(changes=method not in _ONLY_READING) as session:
            async with self._keeper.turn(self._order) if method in _LIKE_A_CELL else contextlib.nullcontext():
                value = await getattr(session, method)(**arguments)
            if method in ("reset", "finish"):
                self.history.add(Reset())
        return value

    async def run(self, source: Source, changes: Mapping[str, Any], listener: Listener | None) -> Result:
        async with self._using(changes=True) as session:
            async with self._keeper.turn(self._order):
                with span("session.run"):
                    result = await session.run(source, changes, listener)
            await complete_result(result, source, self._keeper.backend)
            result.inputs = list(self.history.inputs)
            self.history.add(cell_record(result))
        return result

    async def upload(self, uploads: Uploads) -> None:
        async with self._using(changes=True) as session:
            _, inputs = await while_describing(session.upload(uploads), uploads)
            self.history.add_inputs(inputs)
            self.uploaded |= dict.fromkeys(uploads)

    async def offer(self) -> Offer:
        return await self._keeper.offer(self.request)

    async def note(self, markdown: str) -> None:
        """Nothing waits for this, so it raises nothing."""
        raise NotImplementedError

    async def entries(self) -> list[Entry]:
        raise NotImplementedError

    async def lost(self) -> list[Lost]:
        raise NotImplementedError

    async def save(self, file: BinaryIO) -> list[Lost]:
        """Write a whole snapshot to a new file, which can be read too."""
        raise NotImplementedError

    async def fork(self, count: int) -> Sequence[RecordedSession]:
        raise NotImplementedError

    async def let_go(self) -> None:
        """A `Session` that stood for this has been dropped."""

    async def close(self) -> None:
        raise NotImplementedError
