"""One tenant's sandboxes, from their creation to their end."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from kernelexec.api.keeping.base import RecordedSession
from kernelexec.api.keeping.kept import KeptSession
from kernelexec.api.session import AsyncSession, use_recorded
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.telemetry import error_name, id_of_secret
from kernelexec.errors import ClosedError, KernelExecError
from kernelexec.server.e2b.models import DEFAULT_LIFETIME, Context, NewSandbox, SandboxRecord
from kernelexec.server.e2b.sandbox import Sandbox, not_found
from kernelexec.server.e2b.settings import asked_settings
from kernelexec.server.e2b.snapshots import Snapshots
from kernelexec.server.records import Records
from kernelexec.server.service import Service
from kernelexec.server.wire_protocol import STATE_KEY, unsupported

_log = logging.getLogger(__name__)
_TEMPLATES = ("base", "code-interpreter-v1")


class Sandboxes:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.snapshots = Snapshots(service)
        self._records = Records(SandboxRecord, service.folder_for("e2b"))
        self._by_id: dict[str, Sandbox] = {}
        self._tasks = BackgroundTasks()

    async def start(self) -> None:
        records = list(self._records)
        sessions = set(await self.service.box.sessions()) if records else set()
        for record in records:
            if record.id in sessions:
                self._add(record)
            else:  # It has expired, or had never been parked when its server was killed.
                self._records.remove(record.id)
        self._tasks.start(self._do_chores())

    async def stop(self) -> None:
        """The sessions are parked, and the next server finds them."""
        self._tasks.cancel()
        for sandbox in self._by_id.values():
            sandbox.stop_work()
            if sandbox.timer:
                sandbox.timer.cancel()
            if sandbox.has_new_counts:
                sandbox.save()
        await self._tasks.wait()
        self.snapshots.close()

    def all(self) -> list[Sandbox]:
        return list(self._by_id.values())

    def get(self, sandbox_id: str) -> Sandbox | None:
        if sandbox_id in self._by_id:
            return self._by_id[sandbox_id]
        record = self._records.load(sandbox_id)  # Another server may have made it.
        return self._add(record) if record else None

    def find(self, sandbox_id: str) -> Sandbox:
        sandbox = self.get(sandbox_id)
        if sandbox is None:
            raise HTTPException(HTTPStatus.NOT_FOUND, not_found(sandbox_id))
        return sandbox

    def _add(self, record: SandboxRecord) -> Sandbox:
        sandbox = self._by_id[record.id] = Sandbox(self.service, record, self._records.save)
        self._watch_for_end(sandbox)
        return sandbox

    async def create(self, body: NewSandbox, idempotency_key: str | None) -> Sandbox:
        for sandbox in self._by_id.values() if idempotency_key else ():
            if sandbox.record.idempotency_key == idempotency_key:
                return sandbox
        if body.auto_pause:
            self._check_can_pause()
        asked = asked_settings(body)
        if body.template_id in _TEMPLATES:
            session = await self.service.box.session(**self.service.options_within_ceilings(asked))
            contexts: dict[str, Context] = {}
        else:
            session, contexts = await self.snapshots.resume(body.template_id, asked)
        settings = self.service.operator_settings.replace(self.service.changes_within_ceilings(asked))
        record = SandboxRecord(
            **_beginning(session, body.timeout),
            template=body.template_id,
            metadata=body.metadata or {},
            cpus=settings.cpus,
            memory=settings.memory,
            disk=settings.disk,
            has_network=settings.has_network,
            contexts=contexts,
            paused_retention=body.paused_retention_seconds,
            pauses_at_end=bool(body.auto_pause),
            pause_keeps_memory=body.auto_pause_memory is not False,
            resumes_on_use=bool(body.auto_resume and body.auto_resume.enabled),
            idempotency_key=idempotency_key,
        )
        return self._begin(record)

    def _begin(self, record: SandboxRecord) -> Sandbox:
        sandbox = self._add(record)
        sandbox.save()
        sandbox.default_context("python")
        return sandbox

    async def fork(self, sandbox: Sandbox, count: int, lifetime: int | None) -> list[Sandbox]:
        branches = await sandbox.session.fork(count)
        beginnings = [_beginning(branch, lifetime) | {"idempotency_key": None} for branch in branches]
        return [self._begin(sandbox.record.model_copy(update=beginning, deep=True)) for beginning in beginnings]

    def set_end(self, sandbox: Sandbox, seconds: float) -> None:
        sandbox.record.ends_at = time.time() + seconds
        sandbox.save()
        self._watch_for_end(sandbox)

    def _watch_for_end(self, sandbox: Sandbox) -> None:
        if sandbox.timer:
            sandbox.timer.cancel()
        if not sandbox.is_gone:
            seconds = sandbox.record.ends_at - time.time()
            loop = asyncio.get_running_loop()
            sandbox.timer = loop.call_later(seconds, lambda: self._tasks.start(self._reach_end(sandbox)))

    async def _reach_end(self, sandbox: Sandbox) -> None:
        stored = self._records.load(sandbox.record.id)
        if stored and stored.ends_at > sandbox.record.ends_at:  # Another server has put it off.
            sandbox.record = stored
        if sandbox.record.ends_at > time.time():
            self._watch_for_end(sandbox)
        elif not (sandbox.is_running and sandbox.record.pauses_at_end):
            await self.kill(sandbox)
        else:
            await self._pause_at_end(sandbox)

    async def _pause_at_end(self, sandbox: Sandbox) -> None:
        try:
            await self.pause(sandbox, keeps_memory=sandbox.record.pause_keeps_memory)
        except HTTPException:  # A client has just paused it.
            return
        except ClosedError:
            await self.kill(sandbox)
        except KernelExecError as error:  # It stays awake, and is parked later like any idle session.
            _log.warning("Session %s could not be parked (%s)", id_of_secret(sandbox.record.id), error_name(error))
            sandbox.record.paused_at = time.time()
            self._keep_paused(sandbox)

    def _keep_paused(self, sandbox: Sandbox) -> None:
        keep_for, wanted = self.service.operator_settings.keep_for, sandbox.record.paused_retention
        self.set_end(sandbox, keep_for if wanted is None else min(wanted, keep_for))

    def _check_can_pause(self) -> None:
        if self.service.state_dir is None:
            raise unsupported("pausing on a server that has no state_dir")

    async def pause(self, sandbox: Sandbox, *, keeps_memory: bool) -> None:
        """A running cell is interrupted, and commands are killed, even if it then fails."""
        self._check_can_pause()
        record = sandbox.record
        async with sandbox.changing:
            if not sandbox.is_running:
                raise HTTPException(HTTPStatus.CONFLICT, "The sandbox is paused already.")
            record.paused_at = time.time()
            sandbox.stop_work()
            try:
                if not keeps_memory:
                    await sandbox.session.reset()
                await use_recorded(sandbox.session, _park)
            except BaseException:
                record.paused_at = None
                raise
            self._keep_paused(sandbox)

    async def resume(self, sandbox: Sandbox, lifetime: int | None) -> None:
        """One that is running only has its end put off."""
        record = sandbox.record
        lifetime = DEFAULT_LIFETIME if lifetime is None else lifetime
        async with sandbox.changing:
            await self.wake(sandbox)
            if not sandbox.is_running or record.ends_at < time.time() + lifetime:
                self.mark_running(sandbox, lifetime)

    async def wake(self, sandbox: Sandbox) -> None:
        """One whose session has gone is forgotten."""
        try:
            await use_recorded(sandbox.session, _wake)
        except ClosedError:
            if not self.service.keeper.is_closed:
                await self.kill(sandbox)
            raise

    def mark_running(self, sandbox: Sandbox, lifetime: int) -> None:
        """Its session wakes on its next use."""
        sandbox.record.paused_at = None
        self.set_end(sandbox, lifetime)

    async def kill(self, sandbox: Sandbox) -> None:
        sandbox.is_gone = True
        self._by_id.pop(sandbox.record.id, None)
        self._records.remove(sandbox.record.id)
        self._watch_for_end(sandbox)
        sandbox.stop_work()
        await asyncio.shield(self._tasks.start(sandbox.session.close()))

    async def _do_chores(self) -> None:
        """A sandbox that is running may have processes at work, so it does not count as idle."""
        while True:
            self.snapshots.sweep()
            await asyncio.sleep(self.service.idle_seconds / 3)
            for sandbox in self.all():
                if sandbox.is_running and sandbox.record.id in self.service.keeper.awake:
                    self._tasks.start(use_recorded(sandbox.session, _wake))


def _beginning(session: AsyncSession, lifetime: int | None) -> dict[str, Any]:
    """The fields of a record that each new sandbox has to itself."""
    now = time.time()
    lifetime = DEFAULT_LIFETIME if lifetime is None else lifetime
    times = {"started_at": now, "ends_at": now + lifetime, "lifetime": lifetime}
    return {"id": session.id, "salt": secrets.token_hex(16), **times}


async def _park(session: RecordedSession) -> None:
    assert isinstance(session, KeptSession)
    await session.park_now()


async def _wake(session: RecordedSession) -> None:
    await session.lost()


def sandboxes_of(connection: HTTPConnection) -> Sandboxes:
    sandboxes: Sandboxes = connection.scope[STATE_KEY]
    return sandboxes
