"""Which actors the cluster's nodes have, and what its autoscaler is told."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError

from kernelexec.backends.nodes.member import Member
from kernelexec.backends.ray.demand import Demand
from kernelexec.backends.ray.link import RayLink
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings

_log = logging.getLogger(__name__)
_WATCH_SECONDS = 1
_CLOSE_SECONDS = 10
_CPUS_AN_ACTOR = 32  # It has workers for them. With more actors, each call of Ray would carry fewer cells.
IDLE_SECONDS = 300  # After this, a node's actors are let go, as the autoscaler removes no node that has one.


class Membership:
    def __init__(self, settings: Settings) -> None:
        self._given_settings = settings.model_dump(exclude_unset=True)  # Each node has its own defaults.
        self._workers = settings.workers
        self._by_node: dict[str, list[Member]] = {}  # A node that rests has none.
        self._cpus: dict[str, int] = {}
        self._cells = 0  # That are running or waiting.
        self._most_cells = 0  # Since the last look.
        self._demand = Demand()
        self._closing = BackgroundTasks()

    def __iter__(self) -> Iterator[Member]:
        return (member for members in self._by_node.values() for member in members)

    def note_demand(self, cells: int) -> None:
        """A cell has come (1) or gone (-1)."""
        self._cells += cells
        self._most_cells = max(self._most_cells, self._cells)

    async def watch(self) -> None:
        while True:
            demand = max(self._most_cells, sum(member.running_calls for member in self))
            self._most_cells = self._cells
            with ignoring(RayError, _log, "listing the cluster's nodes"):
                self._update(await in_thread(ray.nodes), demand)
                await self._request(demand)
            for member in self:
                member.probe_if_not_ready()
            await asyncio.sleep(_WATCH_SECONDS)

    async def _request(self, cpus: int) -> None:
        """The actors reserve no CPUs, which would keep other work off a node that runs no cell."""
        if cpus or self._demand.cpus:
            await in_thread(self._demand.announce, cpus)

    def _update(self, nodes: list[dict[str, Any]], demand: int) -> None:
        # A node without CPUs, as a head often is, is not meant to do work.
        usable = {node["NodeID"]: node for node in nodes if node["Alive"] and node["Resources"].get("CPU")}
        self._cpus = {node_id: max(1, int(node["Resources"]["CPU"])) for node_id, node in usable.items()}
        for node_id in self._by_node.keys() - usable.keys():
            self._let_go(self._by_node.pop(node_id))
        for node_id, node in usable.items():
            members = self._by_node.get(node_id)
            other_cpus = sum(self._cpus[other] for other, busy in self._by_node.items() if busy and other != node_id)
            is_needed = other_cpus < max(1, demand) or not any(member.pool_size for member in self)
            if members is None or (is_needed and not members):
                self._by_node[node_id] = self._enlist(node)
            elif members and not is_needed and all(member.idle_seconds > IDLE_SECONDS for member in members):
                self._let_go(members)
                self._by_node[node_id] = []

    def _enlist(self, node: dict[str, Any]) -> list[Member]:
        node_id = node["NodeID"]
        name = f"{node['NodeManagerAddress']} ({node_id[:8]})"
        cpus = self._cpus[node_id]
        count = math.ceil(cpus / _CPUS_AN_ACTOR) if self._workers is None else max(1, self._workers)
        return [Member(RayLink(node_id, name, self._given_settings, count, cpus), name) for _ in range(count)]

    def _let_go(self, members: list[Member]) -> None:
        for member in members:
            self._closing.start(member.close(_CLOSE_SECONDS))

    async def close(self) -> None:
        self._let_go(list(self))
        self._by_node.clear()
        with ignoring(RayError, _log, "withdrawing the request for CPUs"):
            await self._request(0)
        await self._closing.wait()
