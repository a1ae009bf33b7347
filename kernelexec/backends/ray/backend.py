"""Sends each call to a node with room, and keeps each session on its node. Ray does the rest."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, BinaryIO, TypeVar

from kernelexec.backends.local.backend import LocalBackend
from kernelexec.backends.nodes.member import Member
from kernelexec.backends.nodes.session import NodeSession, loaded
from kernelexec.backends.protocol import Offer, SandboxRequest
from kernelexec.backends.ray.membership import Membership
from kernelexec.common.tasks import detached_task
from kernelexec.config import Settings
from kernelexec.errors import CapacityError, RemoteError
from kernelexec.execution.source import Source
from kernelexec.result import Listener, Result
from kernelexec.snapshots.manifest import Manifest

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
_READY_POLL_SECONDS = 0.05
_EMPTY_CLUSTER_SECONDS = 30


def _load_with_sessions(member: Member) -> float:
    return (member.open_sessions + member.running_calls) / member.pool_size


class RayBackend:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._checker = LocalBackend(settings)  # It never starts a sandbox.
        self._members = Membership(settings)
        self._watching: asyncio.Task[None] | None = None

    def check(self, request: SandboxRequest) -> None:
        self._checker.check(request)

    async def _ready_members(self) -> list[Member]:
        self._watching = self._watching or detached_task(self._members.watch())
        started = time.monotonic()
        while True:
            members = list(self._members)
            ready = [member for member in members if member.pool_size]
            if ready:
                return ready
            failures = [member.failure for member in members if member.failure]
            if members and len(failures) == len(members):
                raise failures[0]
            if not members and time.monotonic() - started > _EMPTY_CLUSTER_SECONDS:
                raise RemoteError("The Ray cluster has no node with a CPU.")
            await asyncio.sleep(_READY_POLL_SECONDS)

    async def _on_least_loaded(self, load: Callable[[Member], float], work: Callable[[Member], Awaitable[_T]]) -> _T:
        *others, last = sorted(await self._ready_members(), key=load)
        for member in others:
            try:
                return await work(member)
            except CapacityError:
                _log.info("%s is full, so the next is tried", member.title)
        return await work(last)

    async def offer(self, request: SandboxRequest) -> Offer:
        self.check(request)
        offer = await self._checker.offer(request)
        pool_size = sum(member.pool_size for member in self._members)
        of_nodes = {"concurrency": pool_size or offer.settings.concurrency, "total_memory": self.settings.total_memory}
        return replace(offer, settings=offer.settings.model_copy(update=of_nodes))

    async def warm(self, code: str, request: SandboxRequest) -> None:
        members = await self._ready_members()
        await asyncio.gather(*(member.invoke(None, "warm", code=code, request=request) for member in members))

    async def call(self, source: Source, request: SandboxRequest, listener: Listener | None) -> Result:
        self.check(request)
        request = replace(request, files=await loaded(request.files))
        self._members.note_demand(1)
        try:
            result: Result = await self._on_least_loaded(
                lambda member: member.running_calls / member.pool_size,
                lambda member: member.invoke(None, "call", source=source, request=request, listener=listener),
            )
        finally:
            self._members.note_demand(-1)
        return result

    async def open(self, request: SandboxRequest) -> NodeSession:
        request = replace(request, files=await loaded(request.files))
        return await self._on_least_loaded(
            _load_with_sessions, lambda member: NodeSession(member, request.toolbox).open(request)
        )

    async def resume(self, request: SandboxRequest, snapshot: BinaryIO, manifest: Manifest) -> NodeSession:
        self.check(request)
        request = replace(request, files=await loaded(request.files))
        return await self._on_least_loaded(
            _load_with_sessions, lambda member: NodeSession(member, request.toolbox).resume(request, snapshot, manifest)
        )

    async def image_record(self, image_id: str) -> dict[str, Any] | None:
        for member in await self._ready_members():
            record: dict[str, Any] | None = await member.invoke(None, "image_record", image_id=image_id)
            if record:
                return record
        return None

    async def trouble(self) -> str | None:
        is_any_ready = any(member.pool_size for member in self._members)
        return None if is_any_ready or not self._watching else "no node of the cluster is ready"

    def add_parker(self, park_one: Callable[[], Awaitable[bool]]) -> None:
        """A node that is short of memory refuses the work, and another gets it."""

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        await self._members.close()
