"""Admits calls and sessions, and gives each a spare."""

from __future__ import annotations

import asyncio
import functools
import logging
import resource
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from kernelexec.backends.local import templates
from kernelexec.backends.local.call import run_call
from kernelexec.backends.local.capacity import Capacity, most_workers
from kernelexec.backends.local.claimed import ClaimedSandbox, NeverRanError
from kernelexec.backends.local.runtimes import Runtimes
from kernelexec.backends.local.workspace import check_room, memory_for
from kernelexec.backends.protocol import Offer, SandboxRequest
from kernelexec.common.languages import LANGUAGES
from kernelexec.common.sizes import machine_cpus
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.config.packages import R_PREFIX
from kernelexec.config.settings import SCOPES
from kernelexec.config.variants import Variants
from kernelexec.errors import CapacityError, SandboxError, SnapshotError
from kernelexec.execution.source import Source
from kernelexec.images.record import ImageRecord
from kernelexec.images.spec import load_spec, package_names
from kernelexec.result import Listener, Lost, Result
from kernelexec.sandbox.limits.budget import MemoryBudget
from kernelexec.sandbox.protocol import Template

if TYPE_CHECKING:
    from kernelexec.backends.local.session import LocalSession
    from kernelexec.backends.local.staging import Staged
    from kernelexec.backends.local.workers import Workers
    from kernelexec.backends.nodes.member import Member
    from kernelexec.sandbox.limits.ledger import Ledger
    from kernelexec.snapshots.manifest import Manifest

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
_ATTEMPTS = 3
_RETRY_SECONDS = 0.02
_STARTS_A_CPU = 4
_CALLS_BEFORE_WORKERS = 20
_WANTED_DESCRIPTORS = 16384  # Each sandbox takes about a dozen, and the usual soft limit is 1,024.


def _allow_more_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_DESCRIPTORS)), hard))


class LocalBackend:
    def __init__(self, settings: Settings, ledger: Ledger | None = None, *, cpus: int | None = None) -> None:
        """A worker is given the `ledger` of its interpreter, and an actor of Ray its share of the node's `cpus`."""
        _allow_more_descriptors()
        self.settings = settings
        self._variants = Variants(settings)
        self._capacity = Capacity(settings)
        self._budget = MemoryBudget(settings.total_memory, ledger)
        self._workers: Workers | None = None
        self._most_workers = most_workers(settings, cpus)
        self._runtimes = Runtimes(self._budget)
        self._budget.drop_spares = self._runtimes.drop_spares
        self._claimed: set[ClaimedSandbox] = set()
        self._session_count = 0
        self._call_count = 0
        self._image_records: dict[str, ImageRecord] = {}

    def check(self, request: SandboxRequest) -> None:
        self._settings_for(request)

    def _settings_for(self, request: SandboxRequest) -> Settings:
        settings = self._variants.with_changes(request.changes)
        check_room(request.files, settings)
        return settings

    async def offer(self, request: SandboxRequest) -> Offer:
        settings = self._settings_for(request)
        spec = load_spec(settings.image)  # The spec instead of the image, so as not to wait for a build.
        conda_packages = package_names(spec)
        return Offer(
            settings=settings.model_copy(
                update={"concurrency": self._capacity.size, "total_memory": self._budget.size}
            ),
            languages=tuple(name for name, language in LANGUAGES.items() if language.conda_package in conda_packages),
            packages=(
                *conda_packages,
                *spec.pip,
                *settings.packages,
                *(R_PREFIX + name for name in settings.r_packages),
            ),
            tools=tuple(request.toolbox.descriptions.values()) if request.toolbox else (),
        )

    async def warm(self, code: str, request: SandboxRequest) -> None:
        settings = self._settings_for(request)
        async with self._runtimes.pool_for(settings) as pool:
            await pool.warm(templates.for_cell(settings.language, code), settings)
        workers = self._workers_if_due()
        members = await workers.started() if workers else []
        await asyncio.gather(*(member.invoke(None, "warm", code=code, request=request) for member in members))

    def _workers_if_due(self) -> Workers | None:
        """A program that makes a few calls does not pay for their import."""
        is_due = self.settings.workers or self._call_count > _CALLS_BEFORE_WORKERS
        if self._workers is None and self._most_workers and is_due:
            from kernelexec.backends.local.workers import Workers

            self._workers = Workers(self.settings, self._most_workers, self._capacity.size, self._budget)
        return self._workers

    async def call(self, source: Source, request: SandboxRequest, listener: Listener | None) -> Result:
        settings = self._settings_for(request)
        self._call_count += 1
        async with self._capacity.turn():
            workers = self._workers_if_due()
            worker = workers.choose() if workers else None
            if worker:
                # A worker that is short of memory cannot park a session to make room, and this process can.
                with ignoring(CapacityError, _log, "giving a call to a worker"):
                    return await self._call_on(worker, source, settings, request, listener)
            return await _with_retries(lambda: self._attempt_call(source, settings, request, listener))

    async def _call_on(
        self, worker: Member, source: Source, settings: Settings, request: SandboxRequest, listener: Listener | None
    ) -> Result:
        """With plain values, as a worker cannot import the caller's own classes, such as an enum."""
        changes = {name: getattr(settings, name) for name in request.changes}
        paths = {name for name in changes if SCOPES[name].is_path}
        if paths:
            changes |= settings.model_dump(mode="json", include=paths)
        files = {name: upload.plain() for name, upload in request.files.items()}
        plain = SandboxRequest(changes, files, request.toolbox)
        result: Result = await worker.invoke(None, "call", source=source, request=plain, listener=listener)
        image_id = result.environment["image"]
        if image_id not in self._image_records:  # Now, as the worker may end before the record is asked for.
            with ignoring(SandboxError, _log, "fetching an image's record from a worker"):
                self._image_records[image_id] = await worker.invoke(None, "image_record", image_id=image_id)
        return result

    async def _attempt_call(
        self, source: Source, settings: Settings, request: SandboxRequest, listener: Listener | None
    ) -> Result:
        sandbox = await self._claim(templates.for_cell(settings.language, source.code), settings, request)
        try:
            return await run_call(sandbox, source, settings, listener)
        finally:
            await sandbox.close()

    async def open(self, request: SandboxRequest) -> LocalSession:
        settings = self._settings_for(request)
        return await self._open(templates.for_session(settings.language), settings, request)

    def _check_room_for(self, count: int) -> None:
        most = self.settings.max_sessions
        if self._session_count + count > most:
            _log.info("Limit reached: %d sessions are open", self._session_count)
            raise CapacityError(
                f"{self._session_count} sessions are open, and {most} may be. Close one, or raise max_sessions."
            )

    async def _open(self, template: Template, settings: Settings, request: SandboxRequest) -> LocalSession:
        from kernelexec.backends.local.session import LocalSession  # With all that snapshots need. A call needs none.

        self._check_room_for(1)
        self._session_count += 1
        try:
            sandbox = await _with_retries(lambda: self._claim(template, settings, request))
        except BaseException:
            self._session_count -= 1
            raise
        sandbox.on_close.callback(self._end_session)
        branch = functools.partial(self._open_branches, settings, replace(request, files={}))
        return LocalSession(sandbox, settings, self._capacity, branch)

    async def resume(self, request: SandboxRequest, snapshot: BinaryIO, manifest: Manifest) -> LocalSession:
        from kernelexec.backends.local.packages import settings_with_packages_of
        from kernelexec.backends.local.staging import stage, staging_file

        settings = self._settings_for(request)
        self._check_room_for(1)
        if settings.workdir and manifest.has_workspace_files:
            raise SnapshotError(
                "The snapshot's files would replace those in the workdir. Resume it without one, and download them."
            )
        async with self._runtimes.pool_for(settings) as pool:
            settings, lost = await settings_with_packages_of(manifest, settings, pool.factory)
            async with self._capacity.turn():
                with staging_file(pool.factory.shelves) as path:
                    staged = await in_thread(stage, snapshot, manifest, settings.env, path)
                    return await self._open_from(staged, settings, request, lost)

    async def _open_from(
        self, staged: Staged, settings: Settings, request: SandboxRequest, lost: Sequence[Lost] = ()
    ) -> LocalSession:
        saved = staged.manifest.languages.get(settings.language)
        template = templates.for_session(settings.language, saved.libraries if saved else ())
        session = await self._open(template, settings, replace(request, files={}))
        try:
            async with self._budget.admitting(staged.manifest.files.size, sandboxes=0):
                await session.restore(staged, lost)
            await session.upload(request.files)
        except BaseException:
            await session.close(is_saved=True)
            raise
        return session

    async def _open_branches(
        self, settings: Settings, request: SandboxRequest, count: int, save: Callable[[], Awaitable[Staged]]
    ) -> list[LocalSession]:
        self._check_room_for(count)
        staged = await save()
        at_once = asyncio.Semaphore(_STARTS_A_CPU * machine_cpus())

        async def open_one() -> LocalSession:
            async with at_once:
                return await self._open_from(staged, settings, request)

        outcomes = await asyncio.gather(*(open_one() for _ in range(count)), return_exceptions=True)
        branches = [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]
        for failure in (outcome for outcome in outcomes if isinstance(outcome, BaseException)):
            await asyncio.gather(*(branch.close() for branch in branches))
            raise failure
        return branches

    async def image_record(self, image_id: str) -> ImageRecord | None:
        return self._image_records.get(image_id)

    async def trouble(self) -> str | None:
        return self._runtimes.trouble(self.settings)

    def add_parker(self, park_one: Callable[[], Awaitable[bool]]) -> None:
        self._budget.parkers.append(park_one)

    async def park_for_memory(self) -> bool:
        """For the host's own needs. Return whether there was a session to park."""
        return await self._budget.park_and_wait()

    def _end_session(self) -> None:
        self._session_count -= 1

    async def _claim(self, template: Template, settings: Settings, request: SandboxRequest) -> ClaimedSandbox:
        await self._budget.prepare_for_cell(self._budget.room_to_grow(settings.memory))
        async with self._budget.admitting(memory_for(request.files, settings)):
            return await self._claim_admitted(template, settings, request)

    async def _claim_admitted(self, template: Template, settings: Settings, request: SandboxRequest) -> ClaimedSandbox:
        async with self._runtimes.pool_for(settings) as pool:
            try:
                spare = await pool.take(template, settings)
            except SandboxError as error:  # Something of the runtime's may just have been killed.
                raise NeverRanError(str(error)) from None
            self._image_records[pool.factory.image.id] = pool.factory.image.record
            sandbox = ClaimedSandbox(spare, pool, settings, request.toolbox)
        self._claimed.add(sandbox)
        sandbox.on_close.callback(self._claimed.discard, sandbox)
        try:
            await sandbox.set_up(request.files)
        except BaseException:
            await sandbox.close()
            raise
        return sandbox

    async def close(self) -> None:
        self._runtimes.refuse_new_work()
        self._most_workers = 0
        for sandbox in list(self._claimed):
            await sandbox.close()
        if self._workers:
            await self._workers.close()
        await self._runtimes.close()
        await self._budget.close()


async def _with_retries(attempt: Callable[[], Awaitable[_T]]) -> _T:
    for number in range(1, _ATTEMPTS):
        try:
            return await attempt()
        except NeverRanError:
            _log.info("Retrying: attempt %d found no working sandbox, and nothing ran", number)
        await asyncio.sleep(_RETRY_SECONDS)
    try:
        return await attempt()
    except NeverRanError as error:
        raise SandboxError(str(error)) from None
