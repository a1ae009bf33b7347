"""A node as an actor of Ray."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelexec.backends.local.backend import LocalBackend
from kernelexec.backends.local.capacity import share_of
from kernelexec.backends.nodes.member import LinkError
from kernelexec.backends.nodes.node import Node
from kernelexec.config import load_settings
from kernelexec.errors import KernelExecError, RemoteError

_MOST_CALLS_AT_ONCE = 10_000  # The node's own pool is the real limit.


class NodeActor(Node):
    def __init__(self, settings: dict[str, Any], actors: int) -> None:
        """It is one of so many on its machine."""
        super().__init__(LocalBackend(share_of(load_settings(**settings), actors)))


class RayLink:
    failure: type[KernelExecError] = RemoteError

    def __init__(self, node_id: str, name: str, settings: Mapping[str, Any], actors: int) -> None:
        self.title = f"The Ray node {name}"
        actor_class = ray.remote(NodeActor).options(
            num_cpus=0,
            max_restarts=-1,
            max_concurrency=_MOST_CALLS_AT_ONCE,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )
        self._actor: Any = actor_class.remote(settings, actors)

    async def ask(self, method: str, *arguments: Any) -> Any:
        reference = getattr(self._actor, method).remote(*arguments)
        try:
            return await reference
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise
        except RayError as error:
            raise LinkError(type(error).__name__) from error

    def kill(self) -> None:
        ray.kill(self._actor)
