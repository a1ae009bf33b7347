"""The caller's side of an actor. A call of Ray costs more than the rest of a cell, so each carries all that waits."""

from __future__ import annotations

import asyncio
import functools
import pickle
import secrets
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelexec.backends.nodes.asking import Asker, LinkError
from kernelexec.backends.ray.actor import NodeActor, Questions, packed
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.errors import KernelExecError, RemoteError

_MOST_CALLS_AT_ONCE = 10_000  # The node's own pool is the real limit.


class _Conversation:
    """It ends with the first failure. The next is with a new actor, unless that one was only out of reach."""

    def __init__(self, actor: Any) -> None:
        self.asker = Asker(self._send)
        self.has_actor_died = False
        self._actor = actor
        self._id = secrets.token_hex(8)
        self._outbox: Questions = []
        self._is_open = False
        self._is_flush_due = False
        self._exchanges = 0  # That are under way.
        self._tasks = BackgroundTasks()
        self._tasks.start(self._open())

    async def _open(self) -> None:
        try:
            await self._actor.open.remote(self._id)
        except RayError as error:
            self._end(error)
        self._is_open = True
        self._flush_soon()

    def _end(self, error: Exception) -> None:
        if isinstance(error, ActorDiedError):
            self.has_actor_died = True
        self.asker.end(type(error).__name__, error)

    def _send(self, message: Any) -> None:
        """Each is pickled by itself, so that one that cannot be takes no other with it."""
        kind, number, *question = message
        self._outbox.append((number, packed(question) if kind == "ask" else None))
        self._flush_soon()

    def _flush_soon(self) -> None:
        if self._is_open and not self._is_flush_due:
            self._is_flush_due = True
            self._tasks.start(self._exchange())

    async def _exchange(self) -> None:
        self._is_flush_due = False
        is_needed = self._outbox or (self.asker.is_waiting and not self._exchanges)
        if self.asker.has_ended or not is_needed:
            return
        self._exchanges += 1
        try:
            for number, answer in await self._send_outbox():
                self.asker.hear(number, pickle.loads(answer))
        except Exception as error:  # Or its answers would be awaited for ever.
            self._end(error)
        finally:
            self._exchanges -= 1
        await asyncio.sleep(0)  # The answers free slots, and the calls that take those can go at once.
        self._flush_soon()

    def _send_outbox(self) -> Any:
        questions, self._outbox = self._outbox, []
        return self._actor.exchange.remote(self._id, questions)


class RayLink:
    failure: type[KernelExecError] = RemoteError

    def __init__(self, node_id: str, name: str, settings: Mapping[str, Any], actors: int, cpus: int) -> None:
        self.title = f"The Ray node {name}"
        actor_class = ray.remote(NodeActor).options(
            num_cpus=0,
            max_restarts=0,  # If Ray restarted it, one that dies as it starts would be waited for without end.
            max_concurrency=_MOST_CALLS_AT_ONCE,
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )
        self._start_actor = functools.partial(actor_class.remote, settings, actors, cpus)
        self._actor: Any = self._start_actor()
        self._conversation: _Conversation | None = None
        self._is_killed = False

    async def ask(self, method: str, *arguments: Any) -> Any:
        if self._conversation is None or self._conversation.asker.has_ended:
            self._replace_dead_actor()
            self._conversation = _Conversation(self._actor)
        return await self._conversation.asker.ask(method, *arguments)

    def _replace_dead_actor(self) -> None:
        if self._conversation and self._conversation.has_actor_died and not self._is_killed:
            self._actor = self._start_actor()

    def may_recover(self, error: LinkError) -> bool:
        cause = error.__cause__
        cannot_start = isinstance(cause, RayActorError) and cause.actor_init_failed
        return not (cannot_start or isinstance(cause, ActorUnschedulableError))

    def kill(self) -> None:
        self._is_killed = True
        ray.kill(self._actor)
