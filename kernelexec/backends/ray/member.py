"""The caller's side of one node's actor."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelexec.backends.output_queue import relay
from kernelexec.backends.ray.node import NodeActor
from kernelexec.errors import ClosedError, KernelExecError, RemoteError
from kernelexec.result import Listener, Result

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 10
_MOST_CALLS_AT_ONCE = 10_000  # The node's own pool is the real limit.


class Member:
    def __init__(self, node: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        self.name = f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"
        self.pool_size = 0  # 0 until the node is ready, and again after a failure.
        self.has_left = False
        self.running_calls = 0
        self.open_sessions = 0
        self.failure: Exception | None = None
        self._probe: asyncio.Task[None] | None = None
        actor_class = ray.remote(NodeActor).options(
            num_cpus=0,
            max_restarts=-1,
            max_concurrency=_MOST_CALLS_AT_ONCE,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        )
        self._actor: Any = actor_class.remote(settings)

    async def invoke(self, session_id: str | None, method: str, /, **arguments: Any) -> Any:
        """Call a method of the node's backend, or of one of its sessions."""
        listener: Listener | None = arguments.get("listener")
        stream_id = secrets.token_hex(8) if listener else None
        if listener:
            del arguments["listener"]
        reference = self._actor.invoke.remote(session_id, method, arguments, stream_id)
        self.running_calls += 1
        try:
            has_ended = False
            while listener and not has_ended:
                chunks, has_ended = await self._actor.pull.remote(stream_id)
                await relay(chunks, listener)
            value = await reference
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise
        except RayError as error:
            raise self._lost(error, in_session=session_id is not None) from error
        finally:
            self.running_calls -= 1
        if isinstance(value, KernelExecError):
            raise value
        if isinstance(value, Result):
            value.environment["node"] = self.name
        return value

    def _lost(self, error: RayError, *, in_session: bool) -> KernelExecError:
        self.pool_size = 0
        failed = f"The Ray node {self.name} failed ({type(error).__name__})."
        _log.info("%s", failed)
        if in_session:
            return ClosedError(f"{failed} The session is lost.")
        return RemoteError(f"{failed} The cell may have run, and was not sent again.")

    def probe_if_not_ready(self) -> None:
        if not self.pool_size and (self._probe is None or self._probe.done()):
            self._probe = asyncio.create_task(self._wait_until_ready())

    async def _wait_until_ready(self) -> None:
        try:
            answer = await self._actor.pool_size.remote()
        except RayError as error:
            answer = RemoteError(f"The Ray node {self.name} cannot run kernelexec: {error}")
        if isinstance(answer, Exception):
            self.failure = answer
            _log.warning("%s", answer)
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            self.failure = None
            self.pool_size = answer

    def kill(self) -> None:
        if self._probe:
            self._probe.cancel()
        ray.kill(self._actor)
