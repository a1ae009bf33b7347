"""Sends each call to a node with room, and keeps each session on its node. Ray does the rest."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..config import Settings
from ..contract import Listener, Offer, Setup, Upload, Uploads, relay
from ..errors import CapacityError, ClosedError, InputError, KernelExecError, RemoteError
from ..local.backend import LocalBackend
from ..result import Result
from ..threads import in_thread
from .node import Node

_log = logging.getLogger("kernelexec.cluster")
_POLL_SECONDS = 1
_RETRY_SECONDS = 10


@dataclass(eq=False)
class _Member:
    name: str
    actor: Any
    size: int = 0  # Of its pool. 0 until it is ready, and again after a failure.
    cells: int = 0
    sessions: int = 0
    probe: asyncio.Task[None] | None = None
    failure: Exception | None = None

    async def do(
        self, session: str | None, method: str, *arguments: Any, listener: Listener | None = None
    ) -> Any:
        stream = secrets.token_hex(8) if listener else None
        reference = self.actor.do.remote(session, method, arguments, stream)
        self.cells += 1
        try:
            ended = False
            while listener and not ended:
                chunks, ended = await self.actor.pull.remote(stream)
                await relay(chunks, listener)
            value = await reference
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise
        except RayError as error:
            self.size = 0
            lost = "The session is lost" if session else "The cell may have run, and was not sent again"
            raise (ClosedError if session else RemoteError)(
                f"The Ray node {self.name} failed ({type(error).__name__}). {lost}."
            ) from error
        finally:
            self.cells -= 1
        if isinstance(value, KernelExecError):
            raise value
        if isinstance(value, Result):
            value.environment["node"] = self.name
        return value

    async def get_ready(self) -> None:
        try:
            answer = await self.actor.ready.remote()
        except RayError as error:
            answer = RemoteError(f"The Ray node {self.name} cannot run kernelexec: {error}")
        self.size, self.failure = (0, answer) if isinstance(answer, Exception) else (answer, None)
        if self.failure:
            _log.warning("%s", self.failure)
            await asyncio.sleep(_RETRY_SECONDS)


async def _loaded(files: Uploads) -> Uploads:
    """A path means nothing on another machine."""
    if not any(isinstance(upload.source, Path) for upload in files.values()):
        return files
    return await in_thread(
        lambda: {name: Upload(upload.read(), upload.executable) for name, upload in files.items()}
    )


class ClusterBackend:
    def __init__(self, settings: Settings) -> None:
        self._given = settings.model_dump(exclude_unset=True)  # Each node has its own defaults.
        self._checker = LocalBackend(settings)  # It never starts a sandbox.
        self._members: dict[str, _Member] = {}
        self._watching: asyncio.Task[None] | None = None

    def check(self, setup: Setup) -> None:
        if setup.toolbox:
            raise InputError(
                "tools= cannot be used on a Ray cluster: a tool runs in the process that has the sandbox."
            )
        self._checker.check(setup)

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(RayError):  # The head is away for a moment.
                nodes = await in_thread(ray.nodes)
                # A node without CPUs, as a head often is, is not meant to do work.
                alive = {
                    node["NodeID"]: node for node in nodes if node["Alive"] and node["Resources"].get("CPU")
                }
                self._members = {
                    name: self._members.get(name) or self._place(node) for name, node in alive.items()
                }
            for member in self._members.values():
                if not member.size and (member.probe is None or member.probe.done()):
                    member.probe = asyncio.create_task(member.get_ready())
            await asyncio.sleep(_POLL_SECONDS)

    def _place(self, node: dict[str, Any]) -> _Member:
        strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        options = {
            "num_cpus": 0,
            "max_restarts": -1,
            "max_concurrency": 10_000,
            "scheduling_strategy": strategy,
        }
        actor = ray.remote(Node).options(**options).remote(self._given)
        return _Member(f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})", actor)

    async def _ready(self) -> list[_Member]:
        self._watching = self._watching or asyncio.create_task(self._watch())
        waited = 0.0
        while not (ready := [member for member in self._members.values() if member.size]):
            if all(member.failure for member in self._members.values()) and (self._members or waited > 30):
                raise next(
                    (m.failure for m in self._members.values() if m.failure),
                    RemoteError("The Ray cluster has no node with a CPU."),
                )
            await asyncio.sleep(0.05)
            waited += 0.05
        return ready

    async def _anywhere(self, load: Callable[[_Member], float], work: Callable[[_Member], Any]) -> Any:
        *others, last = sorted(await self._ready(), key=load)
        for member in others:
            with contextlib.suppress(CapacityError):  # Nothing ran there.
                return await work(member)
        return await work(last)

    async def offer(self, setup: Setup) -> Offer:
        self.check(setup)
        offer = await self._checker.offer(setup)
        pool = sum(member.size for member in self._members.values())
        return (
            replace(offer, settings=offer.settings.model_copy(update={"concurrency": pool}))
            if pool
            else offer
        )

    async def warm(self, code: str, setup: Setup) -> None:
        await asyncio.gather(*(member.do(None, "warm", code, setup) for member in await self._ready()))

    async def call(self, code: str, setup: Setup, listener: Listener | None) -> Result:
        self.check(setup)
        setup = replace(setup, files=await _loaded(setup.files))
        result: Result = await self._anywhere(
            lambda m: m.cells / m.size, lambda m: m.do(None, "call", code, setup, listener=listener)
        )
        return result

    async def open(self, setup: Setup) -> _ClusterSession:
        setup = replace(setup, files=await _loaded(setup.files))

        async def open_on(member: _Member) -> _ClusterSession:
            session = _ClusterSession(member)
            try:
                await session.do("open", setup)
            except BaseException:
                await session.close()
                raise
            return session

        session: _ClusterSession = await self._anywhere(lambda m: (m.sessions + m.cells) / m.size, open_on)
        return session

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        for member in self._members.values():
            if member.probe:
                member.probe.cancel()
            with contextlib.suppress(KernelExecError, TimeoutError):
                await asyncio.wait_for(member.do(None, "close"), 10)
            ray.kill(member.actor)


class _ClusterSession:
    def __init__(self, member: _Member) -> None:
        self._member, self._id = member, secrets.token_hex(16)
        self._order = asyncio.Lock()
        member.sessions += 1

    async def do(self, method: str, *arguments: Any, listener: Listener | None = None) -> Any:
        return await self._member.do(self._id, method, *arguments, listener=listener)

    async def run(self, code: str, changes: Mapping[str, Any], listener: Listener | None) -> Result:
        async with self._order:
            result: Result = await self.do("run", code, changes, listener=listener)
        return result

    async def complete(self, code: str, cursor: int, language: str | None) -> dict[str, Any]:
        return dict(await self.do("complete", code, cursor, language))

    async def upload(self, files: Uploads) -> None:
        await self.do("upload", await _loaded(files))

    async def download(self, name: str) -> bytes:
        return bytes(await self.do("download", name))

    async def list_files(self) -> dict[str, int]:
        return dict(await self.do("list_files"))

    async def interrupt(self) -> None:
        await self.do("interrupt")

    async def reset(self) -> None:
        await self.do("reset")

    async def close(self) -> None:
        self._member.sessions -= 1
        with contextlib.suppress(ClosedError):
            await self.do("close")
