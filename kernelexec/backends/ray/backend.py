"""Sends each call to a node with room, and keeps each session on its node. Ray does the rest."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, BinaryIO, TypeVar

import ray
from ray.exceptions import RayError

from kernelexec.backends.local.backend import LocalBackend
from kernelexec.backends.protocol import Offer, SandboxRequest
from kernelexec.backends.ray.member import Member
from kernelexec.backends.ray.session import RaySession, loaded
from kernelexec.common.tasks import detached_task
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import CapacityError, InputError, KernelExecError, RemoteError
from kernelexec.execution.source import Source
from kernelexec.result import Listener, Result
from kernelexec.snapshots.manifest import Manifest

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
_WATCH_SECONDS = 1
_READY_POLL_SECONDS = 0.05
_EMPTY_CLUSTER_SECONDS = 30
_CLOSE_SECONDS = 10


def _load_with_sessions(member: Member) -> float:
    return (member.open_sessions + member.running_calls) / member.pool_size


class RayBackend:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._given_settings = settings.model_dump(exclude_unset=True)  # Each node has its own defaults.
        self._checker = LocalBackend(settings)  # It never starts a sandbox.
        self._members: dict[str, Member] = {}
        self._watching: asyncio.Task[None] | None = None

    def check(self, request: SandboxRequest) -> None:
        if request.toolbox:
            raise InputError("tools= cannot be used on a Ray cluster: a tool runs in the process that has the sandbox.")
        self._checker.check(request)

    async def _watch_nodes(self) -> None:
        while True:
            with ignoring(RayError, _log, "listing the cluster's nodes"):
                self._update_members(await in_thread(ray.nodes))
            for member in self._members.values():
                member.probe_if_not_ready()
            await asyncio.sleep(_WATCH_SECONDS)

    def _update_members(self, nodes: list[dict[str, Any]]) -> None:
        # A node without CPUs, as a head often is, is not meant to do work.
        workers = {node["NodeID"]: node for node in nodes if node["Alive"] and node["Resources"].get("CPU")}
        for node_id in self._members.keys() - workers.keys():
            self._members[node_id].has_left = True
        self._members = {
            node_id: self._members.get(node_id) or Member(node, self._given_settings)
            for node_id, node in workers.items()
        }

    async def _ready_members(self) -> list[Member]:
        self._watching = self._watching or detached_task(self._watch_nodes())
        started = time.monotonic()
        while True:
            members = list(self._members.values())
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
                _log.info("The Ray node %s is full, so the next is tried", member.name)
        return await work(last)

    async def offer(self, request: SandboxRequest) -> Offer:
        self.check(request)
        offer = await self._checker.offer(request)
        pool_size = sum(member.pool_size for member in self._members.values())
        of_nodes = {"concurrency": pool_size or offer.settings.concurrency, "total_memory": self.settings.total_memory}
        return replace(offer, settings=offer.settings.model_copy(update=of_nodes))

    async def warm(self, code: str, request: SandboxRequest) -> None:
        members = await self._ready_members()
        await asyncio.gather(*(member.invoke(None, "warm", code=code, request=request) for member in members))

    async def call(self, source: Source, request: SandboxRequest, listener: Listener | None) -> Result:
        self.check(request)
        request = replace(request, files=await loaded(request.files))
        result: Result = await self._on_least_loaded(
            lambda member: member.running_calls / member.pool_size,
            lambda member: member.invoke(None, "call", source=source, request=request, listener=listener),
        )
        return result

    async def open(self, request: SandboxRequest) -> RaySession:
        request = replace(request, files=await loaded(request.files))
        return await self._on_least_loaded(_load_with_sessions, lambda member: RaySession(member).open(request))

    async def resume(self, request: SandboxRequest, snapshot: BinaryIO, manifest: Manifest) -> RaySession:
        self.check(request)
        request = replace(request, files=await loaded(request.files))
        return await self._on_least_loaded(
            _load_with_sessions, lambda member: RaySession(member).resume(request, snapshot, manifest)
        )

    async def image_record(self, image_id: str) -> dict[str, Any] | None:
        for member in await self._ready_members():
            record: dict[str, Any] | None = await member.invoke(None, "image_record", image_id=image_id)
            if record:
                return record
        return None

    async def trouble(self) -> str | None:
        is_any_ready = any(member.pool_size for member in self._members.values())
        return None if is_any_ready or not self._watching else "no node of the cluster is ready"

    def add_parker(self, park_one: Callable[[], Awaitable[bool]]) -> None:
        """A node that is short of memory refuses the work, and another gets it."""

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        for member in self._members.values():
            with ignoring((KernelExecError, TimeoutError), _log, "closing a node's sandboxes"):
                await asyncio.wait_for(member.invoke(None, "close"), _CLOSE_SECONDS)
            member.kill()
