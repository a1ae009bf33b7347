"""Sandboxes with a kernel in them, made ahead of need. Each is handed out once."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from kernelexec.backends.local import templates
from kernelexec.backends.local.factory import SandboxFactory
from kernelexec.common.tasks import BackgroundTasks, detached_task
from kernelexec.common.telemetry import ignoring
from kernelexec.config import Settings
from kernelexec.config.scope import Layer
from kernelexec.config.settings import key_of
from kernelexec.errors import SandboxError
from kernelexec.execution.kernel import Kernel
from kernelexec.sandbox.environment import variables_read_at_start
from kernelexec.sandbox.protocol import Sandbox, Template

_log = logging.getLogger(__name__)
_KINDS_KEPT = 10
_WARM_ATTEMPTS = 3
# With another spare in hand, a cell gets the CPUs to itself for this long before a new one is made.
_REFILL_DELAY_SECONDS = 0.02


@dataclass
class Spare:
    sandbox: Sandbox
    kernel: Kernel

    @property
    def is_alive(self) -> bool:
        return self.sandbox.is_alive and self.kernel.exit_code is None


_Queue = deque[asyncio.Task[Spare]]


class SparePool:
    """The spares of one runtime, in a queue for each kind."""

    def __init__(self, factory: SandboxFactory, count: int) -> None:
        self.factory = factory
        self.users = 0  # While there are any, the runtime is not stopped to make room for another.
        self.cleanup = BackgroundTasks()  # So that no caller waits for a sandbox to be torn down.
        self._count = count
        self._is_behind = False  # Calls come faster than spares are made, so CPU counts for more than latency.
        self._queues: dict[Hashable, _Queue] = {}  # The least recently used first.

    def _usable(self, wanted: Template, settings: Settings) -> Template:
        """Preloading pays only if it is done ahead."""
        return wanted if self._count else templates.bare(wanted.language)

    def ready_template(self, wanted: Template, settings: Settings) -> Template:
        """Importing what one cell needs is quicker than waiting for a template that loads more to start."""
        template = self._usable(wanted, settings)
        light = templates.light(template.language)
        is_warm = self.factory.runtime.is_warm
        if not self._count or is_warm(template):
            return template
        if self.factory.runtime.forks:
            self._refill(template, settings)
        return light if is_warm(light) else templates.bare(template.language)

    def _queue(self, template: Template, settings: Settings) -> _Queue:
        kind = kind_of(template, settings)
        queue = self._queues.pop(kind, deque())
        self._queues[kind] = queue
        if len(self._queues) > _KINDS_KEPT:
            self._discard_all(self._queues.pop(next(iter(self._queues))))
        return queue

    def _refill(self, template: Template, settings: Settings) -> _Queue:
        queue = self._queue(template, settings)
        while len(queue) < self._count and not self.factory.budget.is_tight:
            queue.append(detached_task(self._make(template, settings, is_ahead=True)))
        return queue

    async def _make(self, template: Template, settings: Settings, *, is_ahead: bool) -> Spare:
        sandbox = await self.factory.create_sandbox(settings)
        try:
            kernel = await self.factory.start_kernel(sandbox, template, settings)
            if is_ahead and not self._is_behind:
                await kernel.ask("rehearsal_request")
            return Spare(sandbox, kernel)
        except BaseException:
            self.cleanup.start(self.factory.close_sandbox(sandbox))
            raise

    async def warm(self, wanted: Template, settings: Settings) -> None:
        await self.factory.install_packages(settings)
        self._is_behind = False
        for attempt in range(1, _WARM_ATTEMPTS + 1):
            failure = await self._fill(self._usable(wanted, settings), settings)
            if failure is None:
                return
            if attempt == _WARM_ATTEMPTS or not self.factory.runtime.is_alive:
                raise failure
            _log.info("Retrying: a spare failed to start on attempt %d", attempt)

    async def _fill(self, template: Template, settings: Settings) -> BaseException | None:
        """Wait for a full queue. If a spare fails, drop it and return why."""
        queue = self._refill(template, settings)
        tasks = list(queue)
        if tasks:
            await asyncio.wait(tasks)
        failed = [task for task in tasks if not is_usable(task)]
        for task in failed:
            if task in queue:
                queue.remove(task)
                self._discard(task)
        if not failed:
            return None
        return failed[0].exception() or SandboxError("Cannot create a sandbox: it was killed as it started.")

    async def take(self, wanted: Template, settings: Settings) -> Spare:
        await self.factory.install_packages(settings)  # Before any spare is begun, so that a failure is met once.
        template = self.ready_template(wanted, settings)
        if self.factory.runtime.forks and not template.is_warmed_up:  # It only stands in, so it gets no spares.
            return await self._make_now(template, settings)
        spare = await self._take_queued(template, settings)
        if spare is None:
            spare = await self._make_now(template, settings)
            self._refill(template, settings)
        return spare

    async def _make_now(self, template: Template, settings: Settings) -> Spare:
        return await self._wait_for(asyncio.create_task(self._make(template, settings, is_ahead=False)))

    async def _take_queued(self, template: Template, settings: Settings) -> Spare | None:
        queue = self._queue(template, settings)
        self._is_behind = sum(task.done() for task in queue) < self._count
        while queue:
            task = queue.popleft()
            delay = _REFILL_DELAY_SECONDS if queue and queue[0].done() else 0
            asyncio.get_running_loop().call_later(delay, self._refill, template, settings)
            try:
                spare = await self._wait_for(task)
            except SandboxError:  # It was made under other conditions, so a new one is worth a try.
                _log.info("Retrying: a spare had failed to start")
                return None
            if spare.is_alive:
                return spare
            _log.info("Retrying: the spare sandbox %s had died", spare.sandbox.id)
            self._discard(task)
            if not self.factory.runtime.is_alive:
                break
        return None

    async def _wait_for(self, task: asyncio.Task[Spare]) -> Spare:
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self._discard(task)
            raise

    def _discard(self, task: asyncio.Task[Spare]) -> None:
        if task.done() and not task.exception():
            self.factory.budget.account_of(task.result().sandbox).is_closing = True
        self.cleanup.start(_close_when_made(task, self.factory))

    def _discard_all(self, queue: _Queue) -> None:
        while queue:
            self._discard(queue.pop())

    def drop_spares(self) -> None:
        for queue in self._queues.values():
            self._discard_all(queue)

    def stop_refilling(self) -> None:
        self._count = 0
        self.drop_spares()

    async def close(self) -> None:
        self.stop_refilling()
        await self.factory.runtime.stop()
        await self.cleanup.wait()
        await self.factory.close()


def is_usable(made: asyncio.Task[Spare]) -> bool:
    return not made.exception() and made.result().is_alive


def kind_of(template: Template, settings: Settings) -> Hashable:
    """Equal for calls that can use the same spare."""
    return (template, key_of(settings, Layer.SANDBOX), *variables_read_at_start(settings).items())


async def _close_when_made(task: asyncio.Task[Spare], factory: SandboxFactory) -> None:
    # Left to finish instead of cancelled, as a sandbox that is half made is hard to get hold of.
    with ignoring(Exception, _log, "discarding a spare"):
        spare = await task
        spare.kernel.close()
        await factory.close_sandbox(spare.sandbox)
